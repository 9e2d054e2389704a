"""Copies safetensors weights into a GGUF, losing no bits and holding one tensor at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, get_tensor_name_map
from numpy.typing import NDArray

from foredraft.catalog.conversion.architecture import LlamaShape
from foredraft.catalog.conversion.tokenizer import Tokenizer
from foredraft.catalog.progress import OnProgress, Progress

# numpy has no bfloat16, which also rules out the safetensors package's reader.
_STORAGE: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_PER_LAYER = (
    "attn_norm", "attn_q", "attn_k", "attn_v", "attn_output",
    "ffn_norm", "ffn_gate", "ffn_up", "ffn_down",
)  # fmt: skip


@dataclass(frozen=True)
class SourceTensor:
    """`name` is llama.cpp's."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path
    offset: int

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def output_dtype(self) -> str:
        """llama.cpp wants norms and biases in 32 bits."""
        return "F32" if len(self.shape) == 1 else self.dtype

    @property
    def size(self) -> int:
        return self.weights * _STORAGE[self.output_dtype].itemsize

    def read(self, head_size: int) -> NDArray[Any]:
        data = np.fromfile(self.file, _STORAGE[self.dtype], self.weights, offset=self.offset)
        if self.output_dtype != self.dtype:
            widened = (data.astype("<u4") << 16).view("<f4") if self.dtype == "BF16" else data
            data = widened.astype("<f4")
        if self.name.split(".")[-2] in ("attn_q", "attn_k"):
            # Transformers rotates a head's rows i and i + half together; llama.cpp, 2i and 2i + 1.
            halves = data.reshape(self.shape[0] // head_size, 2, head_size // 2, -1)
            data = halves.transpose(0, 2, 1, 3)
        return data.reshape(self.shape)


def read_tensors(files: list[Path], shape: LlamaShape) -> list[SourceTensor]:
    """Raises ValueError if the files hold more or less than a Llama model."""
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, shape.layers)
    tensors = {}
    for file in files:
        start, index = _read_index(file)
        for source, entry in index.items():
            if source == "__metadata__" or source.endswith(".rotary_emb.inv_freq"):
                continue
            name = names.get_name(source, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise ValueError(f"its tensor {source} is no part of a Llama model")
            if entry["dtype"] not in _STORAGE:
                raise ValueError(f"its tensor {source} has the type {entry['dtype']}")
            first, end = entry["data_offsets"]
            if start + end > file.stat().st_size:
                raise ValueError(f"its {file.name} is truncated")
            tensors[name] = SourceTensor(
                name, tuple(entry["shape"]), entry["dtype"], file, start + first
            )
    required = ["token_embd", "output_norm", *(() if shape.tied_output else ("output",))]
    required += [f"blk.{layer}.{part}" for layer in range(shape.layers) for part in _PER_LAYER]
    for part in required:
        if f"{part}.weight" not in tensors:
            raise ValueError(f"its weights lack {part}")
    return list(tensors.values())


def _read_index(path: Path) -> tuple[int, dict[str, Any]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(path.stat().st_size, 100 << 20):
            raise ValueError(f"its {path.name} is not a safetensors file")
        return 8 + length, json.loads(file.read(length))


def write_gguf(
    path: Path,
    label: str,
    shape: LlamaShape,
    tokenizer: Tokenizer,
    folder: Path,
    tensors: list[SourceTensor],
    on_progress: OnProgress,
) -> None:
    writer = GGUFWriter(path, "llama")
    writer.add_name(label)
    shape.write(writer)
    tokenizer.write(writer, folder)
    for tensor in tensors:
        kind = tensor.output_dtype
        writer.add_tensor_info(
            tensor.name, tensor.shape, _STORAGE[kind], tensor.size, GGMLQuantizationType[kind]
        )
    divisors = shape.rope_divisors()
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    done, total = 0, sum(tensor.size for tensor in tensors)
    # Python's own writes keep the errno of a full disk, which numpy's drop.
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % writer.data_alignment))
            file.write(np.ascontiguousarray(tensor.read(shape.head_size)).data)
            done += tensor.size
            on_progress(Progress("convert", label, done, total))
        file.write(bytes(-file.tell() % writer.data_alignment))
        if divisors is not None:
            file.write(divisors.data)
