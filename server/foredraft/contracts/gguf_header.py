"""Reads a GGUF's header without numpy, trusting none of the sizes in it."""

import math
import os
import re
import struct
import time
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from foredraft.contracts.errors import ModelLoadError

# Gemma 4's MTP head.
ASSISTANT = "gemma4-assistant"
HEAD_ARCHITECTURES = ("eagle3", "dflash", "medusa", ASSISTANT)

_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_LONGEST_STRING = 64 << 20
_LONGEST_ARRAY = 1 << 24
# Per-layer settings are arrays too; only a vocabulary's are longer than this.
_SHORT_ARRAY = 1024
# A head or an adapter has fewer tensors, and only their names tell what it is.
_FEW_TENSORS = 64
# File systems keep times coarsely, so a file younger than this could change unseen.
_SETTLED_SECONDS = 2
_LENGTH = struct.Struct("<Q")
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)

# ggml type: (weights in a block, bytes in a block)
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210),
    15: (256, 292), 16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18),
    21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4),
    27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66),
    39: (32, 17), 40: (64, 36), 41: (128, 18),
}  # fmt: skip


@dataclass(frozen=True)
class TensorInfo:
    """`shape` is in ggml's order, the row length first. `offset` counts from the file's start."""

    shape: tuple[int, ...]
    ggml_type: int
    offset: int
    # In bytes.
    size: int


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def setting(self, name: str) -> Any:
        """One of the architecture's own keys, such as block_count. None where it is absent."""
        return self.metadata.get(f"{self.architecture}.{name}")

    @cached_property
    def tensor_bytes(self) -> dict[str, int]:
        return {name: tensor.size for name, tensor in self.tensors.items()}

    @property
    def has_mtp_layers(self) -> bool:
        return any(name.endswith(".nextn.eh_proj.weight") for name in self.tensors)

    @property
    def is_head(self) -> bool:
        """Whether the GGUF is of use only beside the model that it was trained for."""
        has_trunk = any(name.startswith("blk.0.") for name in self.tensors)
        return self.architecture in HEAD_ARCHITECTURES or (self.has_mtp_layers and not has_trunk)

    @property
    def dflash_variant(self) -> str | None:
        """Four kinds of head share DFlash's architecture, and differ in what reads its block."""
        if self.architecture != "dflash":
            return None
        if "markov_w1.weight" in self.tensors:
            return "dspark"
        if "selector_hidden.weight" in self.tensors:
            return "dflash2"
        return "lilicorr" if "lilicorr.hidden_size" in self.metadata else "dflash"


def read_header(path: Path, *, brief: bool = False) -> GgufHeader:
    """Long arrays, such as the token list, are left out.

    A `brief` header of a whole model ends before the token list, and has no tensors.
    """
    try:
        if path.exists() and not path.is_file():
            raise ModelLoadError(f"{path} is not a file. Name a .gguf file.")
        status = path.stat()
        if brief or time.time() - status.st_mtime < _SETTLED_SECONDS:
            return _read(path, brief)
        version = status.st_dev, status.st_ino, status.st_size, status.st_mtime, status.st_ctime
        return _remembered(path, version)
    except OSError as error:
        raise ModelLoadError(f"Cannot read {path}: {error.strerror}.") from error


def _read(path: Path, brief: bool) -> GgufHeader:
    with path.open("rb") as file:
        return _Reader(path, file).header(brief)


# A load asks many times, and each reading steps over every token of the vocabulary.
@lru_cache(maxsize=8)
def _remembered(path: Path, _version: object) -> GgufHeader:
    return _read(path, brief=False)


def read_model_header(path: Path) -> GgufHeader:
    """The first part's metadata and every part's tensors, whose offsets are in their own part."""
    headers = [read_header(Path(part)) for part in parts(str(path))]
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    return GgufHeader(headers[0].metadata, tensors)


def parts(name: str) -> list[str]:
    """Every part of the split GGUF that `name` belongs to, or `name` alone."""
    split = _SPLIT.fullmatch(name)
    if split is None or int(split[3]) == 0:
        return [name]
    stem, _, count, suffix = split.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


def unsplit(name: str) -> str:
    """The name less the numbering of a split GGUF."""
    return _SPLIT.sub(r"\1\4", name)


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = os.fstat(file.fileno()).st_size

    def header(self, brief: bool) -> GgufHeader:
        self._check_signature()
        tensor_count, key_count = self._count(), self._count()
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._string()
            # The first part of a split model may hold no tensors at all.
            is_model = tensor_count > _FEW_TENSORS or not tensor_count
            if brief and is_model and key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges"):
                return GgufHeader(metadata, {})
            value = self._value(self._number("I"))
            if value is not None:
                metadata[key] = value
        index = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        start = -(-self._file.tell() // alignment) * alignment
        starts = sorted({start + at for *_, at in index})
        ends = dict(zip(starts, [*starts[1:], self._size], strict=False))
        tensors = {}
        for name, shape, kind, at in index:
            # A type that is newer than this reader reaches to the next tensor.
            size = max(ends[start + at] - start - at, 0)
            if kind in BLOCKS:
                size = math.prod(shape) // BLOCKS[kind][0] * BLOCKS[kind][1]
            tensors[name] = TensorInfo(shape, kind, start + at, size)
        needed = max((tensor.offset + tensor.size for tensor in tensors.values()), default=0)
        if needed > self._size:
            raise self._truncated(f"it is cut short at {self._size:,} of {needed:,} bytes")
        return GgufHeader(metadata, tensors)

    def _check_signature(self) -> None:
        start = self._file.read(64)
        if not start.startswith(b"GGUF"):
            raise ModelLoadError(f"{self._path} is not a GGUF file{_recognise(start)}.")
        self._file.seek(4)
        version = self._number("I")
        if version not in (2, 3):
            raise ModelLoadError(f"{self._path} is GGUF version {version}; only 2 and 3 load.")

    def _tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self._string(), self._number("I")
        if rank > 4:
            raise self._damaged(f"a tensor has {rank} dimensions")
        shape = tuple(self._number("Q") for _ in range(rank))
        return name, shape, self._number("I"), self._number("Q")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            return self._array(self._number("I"), self._count())
        return self._number(self._scalar_code(kind))

    def _array(self, kind: int, count: int) -> list[Any] | None:
        keep = count <= _SHORT_ARRAY
        if kind == _STRING:
            if keep:
                return [self._string() for _ in range(count)]
            self._skip_strings(count)
            return None
        layout = struct.Struct(f"<{count}{self._scalar_code(kind)}")
        data = self._take(layout.size)
        return list(layout.unpack(data)) if keep else None

    def _skip_strings(self, count: int) -> None:
        while count:
            # The first goes the way that reports damage. The rest of a block go quickly.
            self._string()
            count -= 1
            block, at = self._file.read(1 << 16), 0
            while count and at + 8 <= len(block):
                if (end := at + 8 + _LENGTH.unpack_from(block, at)[0]) > len(block):
                    break
                at, count = end, count - 1
            self._file.seek(at - len(block), os.SEEK_CUR)

    def _scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self._damaged(f"it holds a value of unknown type {kind}")
        return _SCALARS[kind]

    def _string(self) -> str:
        length = int.from_bytes(self._take(8), "little")
        if length > _LONGEST_STRING:
            raise self._damaged(f"it claims a text of {length:,} bytes")
        return self._take(length).decode(errors="replace")

    def _count(self) -> int:
        count: int = self._number("Q")
        if count > _LONGEST_ARRAY:
            raise self._damaged(f"it claims a list of {count:,} items")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, count: int) -> bytes:
        data = self._file.read(min(count, self._size))
        if len(data) < count:
            raise self._truncated(f"it ends inside its header, after {self._size:,} bytes")
        return data

    def _truncated(self, detail: str) -> ModelLoadError:
        return ModelLoadError(f"{self._path} is truncated: {detail}. Download it again.")

    def _damaged(self, detail: str) -> ModelLoadError:
        return ModelLoadError(f"{self._path} is damaged: {detail}. Download it again.")


def _recognise(start: bytes) -> str:
    if not start:
        return ": it is empty"
    if start.startswith(b"version https://git-lfs"):
        return ": it is a Git LFS pointer. Run `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return ": it is a web page, saved in place of the download"
    if start[8:10] == b'{"':
        return ": it holds safetensors. Name its repository, as org/repo:Q4_0, to convert it"
    return ""
