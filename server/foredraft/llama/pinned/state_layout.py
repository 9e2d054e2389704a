"""llama.cpp's format for one sequence's state, at the pinned commit.

After a short header come the full-attention caches, and then exactly what a partial state holds.
Each cache lists its cells, and then each layer's keys and values for all of them.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import BatchEntry, Cells, Runner, State

_HEADER_BYTES = 8
_PROBE_CELLS = 3
# A cell's entry in the list: position, number of sequences, sequence; and between the last two,
# in some models, x and y for M-RoPE and the token.
_ENTRY_BYTES = (12, 24)


@dataclass(frozen=True)
class _Count:
    """The number of cells, in 32 bits."""


@dataclass(frozen=True)
class _Array:
    """[channels, cells, width] bytes. Only a transposed cache has more than one channel."""

    width: int
    channels: int = 1


_Field = bytes | _Count | _Array


class StateLayout:
    def __init__(self, header: bytes, fields: list[_Field]) -> None:
        self._fields = [header, *fields]
        arrays = [field for field in fields if isinstance(field, _Array)]
        self.cell_bytes = sum(array.width * array.channels for array in arrays)
        self.signature = hashlib.sha256(repr(self._fields).encode()).digest()

    def _size(self, count: int) -> int:
        fixed = sum(len(f) if isinstance(f, bytes) else 4 * (f == _Count()) for f in self._fields)
        return fixed + count * self.cell_bytes

    def _arrays(self, state: State, count: int, *, fill: bool) -> Iterator[tuple[Cells, slice]]:
        """Each array as [cells, channels, width], and its columns among a cell's bytes. With
        `fill`, it writes the other fields on the way."""
        offset = column = 0
        for field in self._fields:
            if isinstance(field, _Array):
                width = field.channels * field.width
                array = state[offset : offset + count * width]
                shaped = array.reshape(field.channels, count, field.width).transpose(1, 0, 2)
                yield shaped, slice(column, column + width)
                offset, column = offset + count * width, column + width
                continue
            data = field if isinstance(field, bytes) else struct.pack("<I", count)
            if fill:
                state[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
            offset += len(data)

    def split(self, state: State, count: int) -> Cells:
        if self.cell_bytes and state[_HEADER_BYTES + 4 :][:4].view("<u4")[0] != count:
            raise ModelFailedError(f"llama.cpp's cache does not hold the {count} cells it should.")
        cells, order = np.empty((count, self.cell_bytes), np.uint8), np.arange(count)
        lists = iter(self._starts_of_caches())
        for array, columns in self._arrays(state, count, fill=False):
            if next(lists):
                # Cells lie wherever the pool had room, and those of an image share a position.
                words = np.ascontiguousarray(array[:, 0]).view("<i4")
                order = np.lexsort((*words[:, 2:-2].T, words[:, 0]))
            cells[:, columns] = array[order].reshape(count, -1)
        return cells

    def _starts_of_caches(self) -> list[bool]:
        """For each array, whether it is a list of cells."""
        pairs = zip(self._fields, self._fields[1:], strict=False)
        return [before == _Count() for before, field in pairs if isinstance(field, _Array)]

    def join(self, parts: Iterable[Cells], count: int, checkpoint: State | None) -> State:
        rest = np.empty(0, np.uint8) if checkpoint is None else checkpoint[_HEADER_BYTES:]
        size = self._size(count)
        state = np.empty(size + rest.size, np.uint8)
        state[size:] = rest
        arrays, first = list(self._arrays(state, count, fill=True)), 0
        for part in parts:
            part = part[: count - first]
            for array, columns in arrays:
                target = array[first : first + len(part)]
                target[:] = part[:, columns].reshape(target.shape)
            first += len(part)
        return state


def probe_layout(runner: Runner) -> StateLayout | None:
    """Reads the layout off a few tokens in the empty slot 0. None for one that is not known."""
    runner.decode([BatchEntry(0, 0, [0] * _PROBE_CELLS)])
    whole, partial = (runner.save(0, partial=partial).tobytes() for partial in (False, True))
    runner.truncate(0, 0)
    rest = partial[_HEADER_BYTES:]
    if not whole.endswith(rest):
        return None
    fields = _parse_caches(whole[_HEADER_BYTES : len(whole) - len(rest)])
    return None if fields is None else StateLayout(whole[:_HEADER_BYTES], fields)


def _parse_caches(data: bytes) -> list[_Field] | None:
    """The format does not say how long an entry is, or whether there are values, so each way is
    tried until one accounts for every byte."""
    if not data:
        return []
    for entry_bytes in _ENTRY_BYTES:
        for has_values in (True, False):
            parsed = _parse_cache(data, entry_bytes, has_values)
            if parsed and (later := _parse_caches(data[parsed[1] :])) is not None:
                return parsed[0] + later
    return None


def _parse_cache(
    data: bytes, entry_bytes: int, has_values: bool
) -> tuple[list[_Field], int] | None:
    """One cache's fields, and the bytes that they take."""
    at = 8 + _PROBE_CELLS * entry_bytes
    if len(data) < at + 16 or struct.unpack_from("<II", data) != (1, _PROBE_CELLS):
        return None
    entries = [struct.unpack_from("<iI", data, 8 + n * entry_bytes) for n in range(_PROBE_CELLS)]
    if sorted(entries) != [(position, 1) for position in range(_PROBE_CELLS)]:
        return None
    transposed, layers = struct.unpack_from("<II", data, at)
    fields: list[_Field] = [data[:4], _Count(), _Array(entry_bytes), data[at : at + 16]]
    at += 16
    for index in range(layers * (1 + has_values)):
        if at + 12 > len(data):
            return None
        if transposed and index >= layers:
            array = _Array(*struct.unpack_from("<II", data, at + 4))
        else:
            array = _Array(*struct.unpack_from("<Q", data, at + 4))
        fields += [data[at : at + 12], array]
        at += 12 + _PROBE_CELLS * array.width * array.channels
    return (fields, at) if at <= len(data) else None
