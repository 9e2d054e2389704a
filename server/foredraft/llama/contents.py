"""What a GGUF holds, read before anything is loaded."""

import ctypes
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama import library

_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_STRING = 8


class _OpenParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


@dataclass(frozen=True)
class Contents:
    architecture: str
    # By name, over all the parts of a split file.
    tensor_bytes: Mapping[str, int]

    @property
    def has_trunk(self) -> bool:
        """False for a file that holds only a model's MTP layers."""
        return any(name.startswith("blk.0.") for name in self.tensor_bytes)

    @property
    def is_dspark(self) -> bool:
        """DSpark shares DFlash's architecture, and adds a Markov head."""
        return "markov_w1.weight" in self.tensor_bytes

    @property
    def mtp_bytes(self) -> int:
        """The size of the MTP layers; 0 where there are none."""
        names = [name for name in self.tensor_bytes if name.endswith(".nextn.eh_proj.weight")]
        layers = tuple(name.partition("nextn.")[0] for name in names)
        return sum(size for name, size in self.tensor_bytes.items() if name.startswith(layers))


def read_contents(path: Path) -> Contents:
    library.initialize()
    parts = [path]
    if split := _FIRST_PART.fullmatch(path.name):
        numbers = range(1, int(split[2]) + 1)
        parts = [path.with_name(f"{split[1]}-{n:05}-of-{split[2]}.gguf") for n in numbers] or parts
    read = [_read_part(part) for part in parts]
    tensors = {name: size for part in read for name, size in part.tensor_bytes.items()}
    return Contents(read[0].architecture, tensors)


def _read_part(path: Path) -> Contents:
    ggml, handle, text, index = library.ggml, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
    library.take_errors()
    file = ggml("gguf_init_from_file", handle, text, _OpenParams)(
        os.fsencode(path), _OpenParams(no_alloc=True)
    )
    if not file:
        raise ModelLoadError(f"Cannot load {path}: {library.take_errors()}")
    try:
        architecture = b""
        key = ggml("gguf_find_key", index, handle, text)(file, b"general.architecture")
        if key >= 0 and ggml("gguf_get_kv_type", ctypes.c_int, handle, index)(file, key) == _STRING:
            architecture = ggml("gguf_get_val_str", text, handle, index)(file, key)
        name = ggml("gguf_get_tensor_name", text, handle, index)
        size = ggml("gguf_get_tensor_size", ctypes.c_size_t, handle, index)
        count = ggml("gguf_get_n_tensors", index, handle)(file)
        tensors = {name(file, n).decode(errors="replace"): size(file, n) for n in range(count)}
        return Contents(architecture.decode(errors="replace"), tensors)
    finally:
        ggml("gguf_free", None, handle)(file)
