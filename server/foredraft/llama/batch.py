"""What goes into llama_decode: a batch, and the division of a pass into batches."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from foredraft.contracts.runner import BatchEntry, Embeddings, Features

_ROPE_SECTIONS = 4


def _pointer(array: np.ndarray[Any, Any], element: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(element))


class Batch:
    """Its arrays are numpy's, so that filling it takes no loop over rows."""

    def __init__(self, rows: int, slots_per_row: int) -> None:
        self._tokens = np.zeros(rows, np.int32)
        self._positions = np.zeros(_ROPE_SECTIONS * rows, np.int32)
        self._counting = np.arange(rows, dtype=np.int32)
        self._slot_counts = np.ones(rows, np.int32)
        self._slots = np.zeros((rows, slots_per_row), np.int32)
        self._slot_rows = self._slots.ctypes.data + np.arange(rows) * self._slots.strides[0]
        self._outputs = np.zeros(rows, np.int8)
        self.native = llama_cpp.llama_batch(
            n_tokens=0,
            token=_pointer(self._tokens, ctypes.c_int32),
            pos=_pointer(self._positions, ctypes.c_int32),
            n_seq_id=_pointer(self._slot_counts, ctypes.c_int32),
            seq_id=_pointer(self._slot_rows, ctypes.POINTER(ctypes.c_int32)),
            logits=_pointer(self._outputs, ctypes.c_int8),
        )

    def clear(self) -> None:
        self.native.n_tokens = 0

    def add(self, entry: BatchEntry) -> int:
        """Appends the entry as a chain, and returns its first row."""
        first: int = self.native.n_tokens
        end = first + entry.rows
        if entry.embeddings is None:
            padding = [entry.tokens[-1]] * entry.padding
            self._tokens[first:end] = [*entry.tokens, *entry.draft, *padding]
        self._positions[first:end] = self._counting[: entry.rows] + entry.position
        self._slot_counts[first:end] = 1
        self._slots[first:end, 0] = entry.slot
        self._outputs[first:end] = 0
        last = end - entry.padding
        self._outputs[last - entry.output_rows : last] = 1
        self.native.n_tokens = end
        return first

    def with_features(self, features: Features, *, tokens: bool) -> llama_cpp.llama_batch:
        """This batch with a row of `features` beside each token, or in its place."""
        native = llama_cpp.llama_batch.from_buffer_copy(self.native)
        native.embd = _pointer(features, ctypes.c_float)
        if not tokens:
            native.token = None  # type: ignore[assignment]
            # Without tokens, M-RoPE reads a position for each section, one section after another.
            rows = native.n_tokens
            sections = self._positions[: _ROPE_SECTIONS * rows].reshape(_ROPE_SECTIONS, rows)
            sections[1:-1], sections[-1] = sections[0], 0
        return native

    def with_embeddings(self, embeddings: Embeddings) -> llama_cpp.llama_batch:
        """This batch, which holds one entry, with the embeddings in place of its tokens."""
        native = self.with_features(embeddings.rows, tokens=False)
        if embeddings.positions is not None:
            self._positions[: embeddings.positions.size] = embeddings.positions.ravel()
        return native

    def output_indices(self) -> list[int]:
        return [int(row) for row in np.flatnonzero(self._outputs[: self.native.n_tokens])]

    def place(self, row: int, position: int, slots: Sequence[int]) -> None:
        """Moves a row to its place in a tree."""
        self._positions[row] = position
        self._slot_counts[row] = len(slots)
        self._slots[row, : len(slots)] = slots


def order_for_snapshots(
    entries: Sequence[BatchEntry], snapshot_rows: int, ubatch_rows: int
) -> tuple[list[list[int]], set[int]]:
    """The indices of the entries for each call in turn, and the slots whose snapshots will hold.

    llama.cpp runs entries of unequal length as several micro-batches, and moves the recurrent
    states of each one's sequences next to one another. A sequence that is pushed aside keeps its
    state but not its snapshots, and a rollback may then succeed with another sequence's. A
    micro-batch of one sequence moves nothing.
    """
    everything = list(range(len(entries)))
    rows = entries[0].rows
    if len(entries) == 1 or (
        all(entry.rows == rows for entry in entries) and rows * len(entries) <= ubatch_rows
    ):
        return [everything], {entry.slot for entry in entries}
    by_length: dict[int, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        if len(entry.tokens) < entry.rows <= snapshot_rows:
            by_length[entry.rows].append(index)
    if not by_length:
        return [everything], set()
    # Those that need no snapshots go first, then one micro-batch of several, then single ones.
    rows = max(by_length, key=lambda length: len(by_length[length]))
    together = by_length[rows][: ubatch_rows // rows]
    drafting = [index for group in by_length.values() for index in group]
    others = [index for index in everything if index not in drafting]
    calls = [others, together, *([index] for index in drafting if index not in together)]
    return [call for call in calls if call], {entries[index].slot for index in drafting}
