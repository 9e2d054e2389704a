"""Copies safetensors weights into a GGUF, losing no bits and holding one tensor at a time."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGMLQuantizationType, GGUFWriter, get_tensor_name_map
from numpy.typing import NDArray

from foredraft.catalog.conversion.tokenizer import Tokenizer
from foredraft.catalog.progress import OnProgress, Progress

# numpy has no bfloat16, which also rules out the safetensors package's reader.
_STORAGE: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
# Like norms and biases, llama.cpp wants these in 32 bits.
_WIDE = ("ffn_gate_inp.weight", "position_embd.weight", "token_types.weight")
_name_map = cache(get_tensor_name_map)

# Gives a JSON file of the repository, or None where there is none.
ReadDocument = Callable[[str], Any]
# Each value by the writer's method for it, which knows its key and its type.
Metadata = dict[Callable[[GGUFWriter, Any], None], Any]


@dataclass(frozen=True)
class SourceTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path
    offset: int
    # For queries and keys, whose rows are put in llama.cpp's order.
    rotary_head_size: int | None = None
    # The file stacks two matrices for each expert, and this is the first or the second.
    stacked_at: int | None = None

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def output_dtype(self) -> str:
        return "F32" if len(self.shape) == 1 or self.name.endswith(_WIDE) else self.dtype

    @property
    def size(self) -> int:
        return self.weights * _STORAGE[self.output_dtype].itemsize

    def half(self, index: int, name: str) -> "SourceTensor":
        experts, rows, columns = self.shape
        return replace(self, name=name, shape=(experts, rows // 2, columns), stacked_at=index)

    def read(self) -> NDArray[Any]:
        stored = self.weights * (1 if self.stacked_at is None else 2)
        data = np.fromfile(self.file, _STORAGE[self.dtype], stored, offset=self.offset)
        if self.stacked_at is not None:
            data = data.reshape(self.shape[0], 2, -1)[:, self.stacked_at]
        if self.output_dtype != self.dtype:
            widened = (data.astype("<u4") << 16).view("<f4") if self.dtype == "BF16" else data
            data = widened.astype("<f4")
        if head_size := self.rotary_head_size:
            # Transformers rotates a head's rows i and i + half together; llama.cpp, 2i and 2i + 1.
            halves = data.reshape(self.shape[0] // head_size, 2, head_size // 2, -1)
            data = halves.transpose(0, 2, 1, 3)
        return data.reshape(self.shape)


class Shape(Protocol):
    """One architecture's hyperparameters, and what becomes of its tensors."""

    @property
    def architecture(self) -> MODEL_ARCH: ...

    @property
    def vocabulary(self) -> int: ...

    @property
    def metadata(self) -> Metadata: ...

    def converted(self, tensor: SourceTensor) -> list[SourceTensor]:
        """What the GGUF holds of a tensor, under llama.cpp's names."""

    def required(self) -> list[str]:
        """llama.cpp's names, less `.weight`."""

    def computed(self) -> dict[str, NDArray[Any]]:
        """Tensors that follow from the hyperparameters."""


def gguf_name(architecture: MODEL_ARCH, layers: int, source: str) -> str:
    name = _name_map(architecture, layers).get_name(source, try_suffixes=(".weight", ".bias"))
    if name is None:
        kind = MODEL_ARCH_NAMES[architecture]
        raise ValueError(f"its tensor {source} is no part of a {kind} model")
    return name


def read_tensors(files: list[Path], shape: Shape) -> list[SourceTensor]:
    """Raises ValueError if the files hold more or less than the model."""
    tensors = {}
    for file in files:
        start, index = _read_index(file)
        index.pop("__metadata__", None)
        for name, entry in index.items():
            first, end = entry["data_offsets"]
            if start + end > file.stat().st_size:
                raise ValueError(f"its {file.name} is truncated")
            source = SourceTensor(name, tuple(entry["shape"]), entry["dtype"], file, start + first)
            for tensor in shape.converted(source):
                if tensor.dtype not in _STORAGE:
                    raise ValueError(f"its tensor {name} has the type {tensor.dtype}")
                tensors[tensor.name] = tensor
    for part in shape.required():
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
    shape: Shape,
    tokenizer: Tokenizer,
    folder: Path,
    tensors: list[SourceTensor],
    on_progress: OnProgress,
) -> None:
    writer = GGUFWriter(path, MODEL_ARCH_NAMES[shape.architecture])
    writer.add_name(label)
    for add, value in shape.metadata.items():
        add(writer, value)
    tokenizer.write(writer, folder)
    for tensor in tensors:
        kind = tensor.output_dtype
        writer.add_tensor_info(
            tensor.name, tensor.shape, _STORAGE[kind], tensor.size, GGMLQuantizationType[kind]
        )
    computed = shape.computed()
    for name, values in computed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    done, total = 0, sum(tensor.size for tensor in tensors)
    # Python's own writes keep the errno of a full disk, which numpy's drop.
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % writer.data_alignment))
            file.write(np.ascontiguousarray(tensor.read()).data)
            done += tensor.size
            on_progress(Progress("convert", label, done, total))
        file.write(bytes(-file.tell() % writer.data_alignment))
        for values in computed.values():
            file.write(values.data)
            file.write(bytes(-file.tell() % writer.data_alignment))
