"""Turns images into embeddings with mtmd, llama.cpp's library for projectors."""

import ctypes
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from foredraft.contracts.errors import InvalidRequestError, ModelFailedError, ModelLoadError
from foredraft.contracts.images import ImageChunk
from foredraft.contracts.requests import Image
from foredraft.contracts.runner import Embeddings
from foredraft.llama import library
from foredraft.llama.model import LlamaModel

# Every turn of a conversation sends its images again, and may have to compute their cells again.
_SPLITS_KEPT, _EMBEDDING_BYTES_KEPT = 1024, 256 << 20

_Part = Sequence[int] | ImageChunk


class _Pixels:
    """An image that mtmd has decoded, resized and cut into chunks."""

    def __init__(self, context: Any, image: Image) -> None:
        self.data = image.data
        self._chunks: Any = mtmd.mtmd_input_chunks_init()
        buffer = (ctypes.c_uint8 * len(image.data)).from_buffer_copy(image.data)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(context, buffer, len(buffer), False)
        failed = not bitmap or mtmd.mtmd_bitmap_is_audio(bitmap)
        if bitmap:
            marker = mtmd.mtmd_default_marker()
            text = ctypes.pointer(mtmd.mtmd_input_text(marker, len(marker), False, True))
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            failed = failed or bool(mtmd.mtmd_tokenize(context, self._chunks, text, bitmaps, 1))
            mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise InvalidRequestError(
                f"{image.param} holds an unreadable image: {library.take_errors()}", image.param
            )

    def __len__(self) -> int:
        return int(mtmd.mtmd_input_chunks_size(self._chunks))

    def __getitem__(self, index: int) -> Any:
        return mtmd.mtmd_input_chunks_get(self._chunks, index)

    def __del__(self) -> None:
        mtmd.mtmd_input_chunks_free(self._chunks)


class Projector:
    def __init__(
        self, path: Path, model: LlamaModel, identity: bytes, *, threads: int, device: int | None
    ) -> None:
        """`identity` tells this projector from others. `device` is a ggml handle; None: the CPU."""
        mtmd.mtmd_helper_log_set(library.on_log, ctypes.c_void_p())
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.device = device is not None, ctypes.c_void_p(device)
        params.n_threads, params.print_timings, params.warmup = threads, False, False
        self._context: Any = mtmd.mtmd_init_from_file(os.fsencode(path), model.native, params)
        if not self._context:
            raise ModelLoadError(
                f"Cannot use {path} as {model.path.name}'s projector: {library.take_errors()}"
            )
        if not mtmd.mtmd_support_vision(self._context):
            raise ModelLoadError(f"{path} is a projector for sound, which Foredraft does not take.")
        self._identity = identity
        self._width: int = llama_cpp.llama_model_n_embd_inp(model.native)
        self._splits: OrderedDict[bytes, list[_Part]] = OrderedDict()
        self._splits_lock = threading.Lock()
        self._latest: _Pixels | None = None
        # By digest: the embeddings at position 0, and what one position more adds to theirs.
        self._encoded: OrderedDict[int, tuple[Embeddings, Any]] = OrderedDict()

    def split(self, image: Image, salt: str) -> list[_Part]:
        hashed = hashlib.sha256(repr((self._identity, salt)).encode())
        hashed.update(image.data)
        digest = hashed.digest()
        with self._splits_lock:
            parts = self._splits.pop(digest, None) or self._split(image, digest)
            self._splits[digest] = parts
            if len(self._splits) > _SPLITS_KEPT:
                self._splits.popitem(last=False)
        return [replace(p, image=image) if isinstance(p, ImageChunk) else p for p in parts]

    def _split(self, image: Image, digest: bytes) -> list[_Part]:
        pixels = self._latest = _Pixels(self._context, image)
        parts: list[_Part] = []
        for index in range(len(pixels)):
            chunk, count = pixels[index], ctypes.c_size_t()
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                tokens: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
                parts.append(tokens[: count.value])
                continue
            parts.append(
                ImageChunk(
                    # What is remembered must not keep the file alive.
                    replace(image, data=b""),
                    index,
                    int.from_bytes(digest, "little") + index,
                    mtmd.mtmd_input_chunk_get_n_tokens(chunk),
                    mtmd.mtmd_input_chunk_get_n_pos(chunk),
                    not mtmd.mtmd_decode_use_non_causal(self._context, chunk),
                )
            )
        return parts

    def encode(self, chunk: ImageChunk, position: int) -> Embeddings:
        known = self._encoded.pop(chunk.digest, None)
        embeddings, step = known or self._encode(chunk)
        while self._encoded and (
            sum(kept.rows.nbytes for kept, _ in self._encoded.values()) > _EMBEDDING_BYTES_KEPT
        ):
            self._encoded.popitem(last=False)
        self._encoded[chunk.digest] = embeddings, step
        if embeddings.positions is None:
            return embeddings
        return replace(embeddings, positions=embeddings.positions + position * step)

    def _encode(self, chunk: ImageChunk) -> tuple[Embeddings, Any]:
        pixels = self._latest
        if pixels is None or pixels.data != chunk.image.data:
            pixels = self._latest = _Pixels(self._context, chunk.image)
        native = pixels[chunk.index]
        if mtmd.mtmd_encode_chunk(self._context, native):
            raise ModelFailedError(
                f"The projector failed to encode an image: {library.take_errors()}"
            )
        output = mtmd.mtmd_get_output_embd(self._context)
        rows = library.floats(output, chunk.cells, self._width).copy()
        if not mtmd.mtmd_decode_use_mrope(self._context):
            return Embeddings(rows, None, chunk.causal), None
        first, second = (_positions(native, chunk.cells, start) for start in (0, 1))
        return Embeddings(rows, first, chunk.causal), second - first


def _positions(chunk: Any, cells: int, start: int) -> Any:
    """[sections, cells], in the order in which llama.cpp reads them."""
    found = (mtmd.mtmd_decoder_pos * cells)()
    tokens: Any = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
    mtmd.mtmd_helper_image_get_decoder_pos(tokens, start, found)
    return np.array([(at.t, at.y, at.x, at.z) for at in found], np.int32).T
