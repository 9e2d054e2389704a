"""One stored block as a file, in format version 1.

A header, the block's tokens since its parent block, each state's size, the states, and a CRC-32 of
all that. Its name is the block's key, which covers the model, the cache salt and every token.
"""

import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from foredraft.contracts.runner import State
from foredraft.kv_cache.prefix_index import KEY_BYTES, BlockKind, KvBlock
from foredraft.platform.atomic import atomic_write

SUFFIX = ".kv"
_MAGIC, _VERSION = b"FDKV", 1
# Magic, version, identity, parent, kind, marked, length, bytes of tokens, number of states.
_HEADER = struct.Struct(f"<4sI{KEY_BYTES}s{KEY_BYTES}sB?IHH")
_CHECKSUM = struct.Struct("<I")


class UnreadableError(Exception):
    """The file is missing, cut, damaged, or another's."""


def name_of(block: KvBlock) -> str:
    return block.key.hex() + SUFFIX


def file_size(block: KvBlock, states: int) -> int:
    return _HEADER.size + len(block.tokens) + 8 * states + block.size + _CHECKSUM.size


def write_block(folder: Path, identity: bytes, block: KvBlock, states: Sequence[State]) -> None:
    """There is no fsync: a file that a power cut tears fails its checksum."""
    head = _HEADER.pack(
        _MAGIC, _VERSION, identity, block.parent, block.kind, block.marked, block.length,
        len(block.tokens), len(states),
    )  # fmt: skip
    head += block.tokens + struct.pack(f"<{len(states)}Q", *(state.size for state in states))
    writing = atomic_write(folder / name_of(block), mode=0o600, durable=False)
    with writing as partial, partial.open("r+b") as file:
        checksum = zlib.crc32(head)
        file.write(head)
        for state in states:
            data = state.reshape(-1).data
            checksum = zlib.crc32(data, checksum)
            file.write(data)
        file.write(_CHECKSUM.pack(checksum))


def read_block(path: Path, *, with_states: bool) -> tuple[bytes, KvBlock]:
    """The identity of the model that wrote it, and the block."""
    try:
        with path.open("rb") as file:
            identity, block, sizes, head = _read_head(file, path.name)
            if with_states:
                block.states = _read_states(file, sizes, head)
            return identity, block
    except (OSError, ValueError, struct.error) as error:
        raise UnreadableError(f"{path}: {error}") from error


def _read_head(file: BinaryIO, name: str) -> tuple[bytes, KvBlock, tuple[int, ...], bytes]:
    head = file.read(_HEADER.size)
    magic, version, identity, parent, kind, marked, length, spelled, count = _HEADER.unpack(head)
    if (magic, version) != (_MAGIC, _VERSION):
        raise ValueError(f"it is not a cache file of version {_VERSION}")
    tokens, listed = file.read(spelled), file.read(8 * count)
    sizes = struct.unpack(f"<{count}Q", listed)
    block = KvBlock(
        BlockKind(kind), parent, tokens, length, sum(sizes), on_disk=True, marked=marked
    )
    if name != name_of(block) or not block.is_consistent() or not count:
        raise ValueError("its name or its length is not that of its tokens")
    if os.fstat(file.fileno()).st_size != file_size(block, count):
        raise ValueError("it has been cut or extended")
    return identity, block, sizes, head + tokens + listed


def _read_states(file: BinaryIO, sizes: Sequence[int], head: bytes) -> tuple[State, ...]:
    states = tuple(np.frombuffer(file.read(size), np.uint8) for size in sizes)
    checksum = zlib.crc32(head)
    for state in states:
        checksum = zlib.crc32(state.data, checksum)
    if _CHECKSUM.unpack(file.read()) != (checksum,):
        raise ValueError("its checksum is wrong")
    return states
