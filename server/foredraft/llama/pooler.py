"""A llama.cpp context that returns pooled hidden states in place of logits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.gguf_header import parts, read_header
from foredraft.contracts.pooling import POOLING_TYPES, PoolerLimits, Vectors
from foredraft.contracts.recipe import Pooling
from foredraft.contracts.runner import BatchEntry
from foredraft.llama import library
from foredraft.llama.batch import Batch
from foredraft.llama.model import LlamaModel


class _Matrix:
    """A tensor's rows as they are stored, to be dequantized as they are needed."""

    def __init__(self, path: Path, name: str) -> None:
        self.rows: NDArray[np.uint8] = np.empty((0, 0), np.uint8)
        for part in parts(str(path)):
            if tensor := read_header(Path(part)).tensors.get(name):
                stored = np.fromfile(part, np.uint8, tensor.size, offset=tensor.offset)
                self.rows = stored.reshape(*(tensor.shape[1:] or (1,)), -1)
                self._type = gguf.GGMLQuantizationType(tensor.ggml_type)

    def __getitem__(self, indices: NDArray[np.int32]) -> Vectors:
        return np.asarray(gguf.dequantize(self.rows[indices], self._type), np.float32)


class _SegmentEmbedder:
    """llama.cpp gives every token BERT's first segment. This looks tokens up itself, so that
    those after the first separator get the second."""

    def __init__(self, words: _Matrix, segments: _Matrix, separator: int) -> None:
        self._words = words
        self._separator = separator
        first, second = segments[np.arange(2, dtype=np.int32)]
        # llama.cpp's graph still adds the first.
        self._shift = second - first

    @classmethod
    def of(cls, model: LlamaModel) -> "_SegmentEmbedder | None":
        """None for a model that was trained with one segment, or that has a template for pairs."""
        vocabulary, segments = model.vocabulary, _Matrix(model.path, "token_types.weight")
        if len(segments.rows) < 2 or len(vocabulary.separator) != 1:
            return None
        if vocabulary.metadata("tokenizer.chat_template.rerank") is not None:
            return None
        return cls(_Matrix(model.path, "token_embd.weight"), segments, vocabulary.separator[0])

    def embed(self, tokens: NDArray[np.int32]) -> Vectors:
        rows = self._words[tokens]
        separators = np.flatnonzero(tokens == self._separator)
        if len(separators):
            rows[separators[0] + 1 :] += self._shift
        return rows


class LlamaPooler:
    """Use it from one thread."""

    def __init__(
        self,
        model: LlamaModel,
        pooling: Pooling,
        limits: PoolerLimits,
        threads: int,
        flash_attn: bool | None,
    ) -> None:
        params = llama_cpp.llama_context_default_params()
        params.embeddings = True
        params.pooling_type = POOLING_TYPES.index(pooling)
        params.n_ctx = max(limits.context_size, limits.batch_size)
        # Pooling sees one micro-batch at a time.
        params.n_batch = params.n_ubatch = limits.batch_size
        params.n_seq_max = limits.inputs
        params.kv_unified = True
        params.n_threads = params.n_threads_batch = threads
        params.no_perf = True
        if flash_attn is not None:
            params.flash_attn_type = int(flash_attn)
        self.log: list[str] = []
        with library.listening(self.log.append):
            context = model.new_context(params)
        self.model = model
        self.pooling = pooling
        self.limits = limits
        self.native = context
        self._memory = llama_cpp.llama_get_memory(context)
        self._width = 1 if pooling == "rank" else model.hidden_width
        self._segments = _SegmentEmbedder.of(model) if pooling == "rank" else None
        self._batch = Batch(limits.batch_size, 1)

    def pool(self, entries: Sequence[BatchEntry]) -> Vectors:
        self._batch.clear()
        for entry in entries:
            self._batch.add(replace(entry, all_outputs=True))
        batch = self._batch.native
        if self._segments:
            pairs = [np.asarray(entry.tokens, np.int32) for entry in entries]
            embedded = np.concatenate([self._segments.embed(pair) for pair in pairs])
            batch = self._batch.with_features(embedded, tokens=False)
        if self._memory and not entries[0].start:
            llama_cpp.llama_memory_clear(self._memory, False)
        # An encoder has no KV cache.
        run = llama_cpp.llama_decode if self._memory else llama_cpp.llama_encode
        library.check(run(self.native, batch), "embed")
        llama_cpp.llama_synchronize(self.native)
        self.model.check_files()
        if self.pooling == "none":
            vectors = llama_cpp.llama_get_embeddings(self.native)
            return library.floats(vectors, batch.n_tokens, self._width)
        pooled = [llama_cpp.llama_get_embeddings_seq(self.native, each.slot) for each in entries]
        return np.concatenate([library.floats(vector, 1, self._width) for vector in pooled])
