"""What each of a runner's slots holds, and the cheapest way to take some of it back."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from foredraft.contracts.runner import (
    BatchEntry,
    CellLayout,
    Cells,
    Runner,
    RunnerLimits,
    State,
)
from foredraft.kv_cache.cell_ledger import CellLedger
from foredraft.kv_cache.tokens import after_image, before_image, takes_no_position


@dataclass(frozen=True)
class Capabilities:
    # Any tail can be removed at any time. Without it, going back takes a checkpoint.
    can_trim: bool
    # Slots can use the same cells for a common prefix, with no copy.
    can_share: bool
    # llama.cpp runs one pass for each distinct length among a batch's entries.
    splits_uneven_batches: bool
    # The longest entry whose tail can be taken back right after its pass. None: any.
    undoable_rows: int | None
    # A slot that holds fewer tokens than this can be trimmed even without `can_trim`.
    trims_below: int

    @classmethod
    def of(cls, limits: RunnerLimits) -> "Capabilities":
        attention = limits.rollback == "truncate"
        recurrent = limits.rollback in ("snapshot", "restore")
        return cls(
            can_trim=attention,
            can_share=attention,
            splits_uneven_batches=recurrent,
            undoable_rows=limits.snapshot_rows if recurrent else None,
            trims_below=limits.window if limits.rollback == "window" else 0,
        )

    def can_undo(self, rows: int) -> bool:
        """Whether part of an entry of this many rows can be taken back without a saved state."""
        return self.undoable_rows is None or rows <= self.undoable_rows


@dataclass(frozen=True)
class Checkpoint:
    """The recurrent state or sliding window after `length` tokens."""

    length: int
    state: State


@dataclass(frozen=True)
class SavedSlot:
    # The cells that `state` holds, which may be more than are wanted.
    cells: int
    state: State
    checkpoint: Checkpoint | None
    # What `KvCache.save_consumers` gave, or nothing.
    consumer_states: tuple[State, ...]


@dataclass(frozen=True)
class AcceptedRows:
    """The rows of the last pass whose tokens a slot kept, the first of them at `start`."""

    slot: int
    start: int
    rows: list[int]


class HiddenStateConsumer(Protocol):
    """State that shadows the slots, such as a trained head's own cache."""

    def absorb(self, kept: Sequence[AcceptedRows]) -> None:
        """Called after every pass, prefill included, while the pass's features can be read.

        A model that rolls back by restoring computes tokens again, so `start` may lie before
        the end of what the consumer has already seen.
        """

    def rewind(self, slot: int, length: int) -> None: ...

    def share(self, source: int, target: int, length: int) -> None: ...

    def save(self, slot: int) -> Sequence[State]: ...

    def restore(self, slot: int, states: Sequence[State]) -> None: ...


class KvCache:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.limits = runner.limits
        self.capabilities = Capabilities.of(runner.limits)
        self.consumers: list[HiddenStateConsumer] = []
        self.tokens: list[list[int]] = [[] for _ in range(self.limits.slots)]
        # By slot: its latest checkpoint, and the indices of the image cells that take no position.
        self._checkpoints: list[Checkpoint | None] = [None] * self.limits.slots
        self._unplaced: list[list[int]] = [[] for _ in range(self.limits.slots)]
        self._ledger = CellLedger(self.limits.slots)
        self._before_draft: dict[int, Checkpoint] = {}

    def used_cells(self, slots: list[int] | None = None) -> int:
        return self._ledger.used(slots)

    @property
    def free_cells(self) -> int:
        return self.limits.cells - self._ledger.used()

    def position(self, slot: int, length: int) -> int:
        """Of the token that follows the slot's first `length`."""
        return length - bisect_left(self._unplaced[slot], length)

    def prepare(self, entries: Sequence[BatchEntry]) -> None:
        """Saves what `commit` may have to go back to."""
        self._before_draft = {
            entry.slot: self._take_checkpoint(entry.slot)
            for entry in entries
            if entry.rows > len(entry.tokens)
            and entry.start
            and not self.capabilities.can_undo(entry.rows)
        }

    def notify(
        self, entries: Sequence[BatchEntry], accepted_by_slot: Mapping[int, Sequence[int]]
    ) -> None:
        """Shows the consumers what `commit` is about to keep."""
        if not self.consumers:
            return
        kept, first = [], 0
        for entry in entries:
            accepted, drafted = accepted_by_slot.get(entry.slot, ()), first + len(entry.tokens)
            rows = [*range(first, drafted), *(drafted + node for node in accepted)]
            kept.append(AcceptedRows(entry.slot, entry.start, rows))
            first += entry.rows
        for consumer in self.consumers:
            consumer.absorb(kept)

    def commit(self, entry: BatchEntry, accepted: Sequence[int] = ()) -> int:
        """Keeps the entry's committed tokens and the accepted nodes. Returns the slot's length.

        Where that takes a restore, the slot ends up shorter, and the next pass catches up.
        """
        held = self.tokens[entry.slot]
        held += entry.tokens
        held += [entry.draft[node] for node in accepted]
        self._ledger.append(entry.slot, len(held) - entry.start)
        if entry.embeddings:
            self._note_images(entry.slot, entry.start)
        saved = self._before_draft.pop(entry.slot, None)
        if entry.parents is not None:
            self.runner.keep_branch(entry, accepted)
        elif len(held) < entry.start + entry.rows:
            self._go_back(entry.slot, len(held), saved)
        return len(held)

    def _note_images(self, slot: int, start: int) -> None:
        held = self.tokens[slot]
        self._unplaced[slot] += [n for n in range(start, len(held)) if takes_no_position(held[n])]

    def rewind(self, slot: int, length: int, checkpoint: Checkpoint | None = None) -> int:
        """Keeps at most `length` tokens, and returns how many that came to."""
        if length < len(self.tokens[slot]) or length == 0:
            self._go_back(slot, length, checkpoint)
        for consumer in self.consumers:
            consumer.rewind(slot, len(self.tokens[slot]))
        return len(self.tokens[slot])

    def _go_back(self, slot: int, length: int, saved: Checkpoint | None) -> None:
        latest = self._checkpoints[slot]
        if not self.runner.truncate(slot, self.position(slot, length)):
            saved = saved or (latest if latest and latest.length <= length else None)
            if (
                saved is not None
                and self.runner.restore(slot, saved.state, partial=True)
                and self.runner.truncate(slot, self.position(slot, saved.length))
            ):
                length = saved.length
            else:
                length = 0
                self.runner.truncate(slot, 0)
        del self.tokens[slot][length:]
        del self._unplaced[slot][bisect_left(self._unplaced[slot], length) :]
        self._ledger.truncate(slot, length)
        if latest and latest.length > length:
            self._checkpoints[slot] = None

    def reachable(self, slot: int, length: int) -> int:
        """How much `rewind(slot, length)` is sure to keep without being given a checkpoint."""
        held, latest = len(self.tokens[slot]), self._checkpoints[slot]
        if length >= held or self.capabilities.can_trim or held < self.capabilities.trims_below:
            return min(length, held)
        return latest.length if latest and latest.length <= length else 0

    def checkpoint(self, slot: int) -> Checkpoint:
        """Lets `rewind` come back to here, until the next checkpoint."""
        latest = self._checkpoints[slot]
        if latest is None or latest.length != len(self.tokens[slot]):
            latest = self._checkpoints[slot] = self._take_checkpoint(slot)
        return latest

    def _take_checkpoint(self, slot: int) -> Checkpoint:
        return Checkpoint(len(self.tokens[slot]), self.runner.save(slot, partial=True))

    def share(self, source: int, target: int, length: int) -> None:
        self.runner.share(source, target, self.position(source, length))
        self.tokens[target] = self.tokens[source][:length]
        self._unplaced[target] = [n for n in self._unplaced[source] if n < length]
        self._ledger.share(source, target, length)
        for consumer in self.consumers:
            consumer.share(source, target, length)

    def read_cells(
        self, slot: int, start: int, end: int, layout: CellLayout | None, scratch: int | None
    ) -> Cells:
        """With an empty `scratch` sequence, the slot's other cells need not be copied too."""
        if layout is None or not layout.cell_bytes:
            return np.empty((end - start, 0), np.uint8)
        held = self.tokens[slot]
        if scratch is None:
            first, last, state = 0, len(held), self.runner.save(slot, partial=False)
        else:
            first, last = before_image(held, start), after_image(held, end)
            self.runner.share(slot, scratch, self.position(slot, last), self.position(slot, first))
            state = self.runner.save(scratch, partial=False)
            self.runner.truncate(scratch, 0)
        return layout.split(state, last - first)[start - first : end - first]

    def copy(
        self,
        slot: int,
        length: int,
        checkpoint: Checkpoint | None,
        layout: CellLayout | None,
        scratch: int | None,
    ) -> SavedSlot:
        """A state from which another slot can get this one's first `length` tokens, by way of
        `checkpoint` or of the slot's latest."""
        checkpoint, cells = checkpoint or self._checkpoints[slot], len(self.tokens[slot])
        if layout and checkpoint and checkpoint.length == length:
            parts, cells = [self.read_cells(slot, 0, length, layout, scratch)], length
            state = layout.join(parts, length, checkpoint.state)
        else:
            state = self.runner.save(slot, partial=False)
        return SavedSlot(cells, state, checkpoint, self.save_consumers(slot))

    def save_consumers(self, slot: int) -> tuple[State, ...]:
        """How many states each consumer has, and then all of those."""
        saved = [consumer.save(slot) for consumer in self.consumers]
        counts = np.array([len(states) for states in saved], np.int64).view(np.uint8)
        return (counts, *(state for states in saved for state in states))

    def restore(self, slot: int, saved: SavedSlot, tokens: list[int]) -> None:
        """Fills an empty slot with the saved state's first `tokens`, or as many as can be had."""
        if not self.runner.restore(slot, saved.state, partial=False):
            self.runner.truncate(slot, 0)
            return
        self.tokens[slot] = tokens + [0] * (saved.cells - len(tokens))
        self._checkpoints[slot] = saved.checkpoint
        self._ledger.append(slot, saved.cells)
        if min(tokens) < 0:
            self._note_images(slot, 0)
        if saved.consumer_states:
            counts, *states = saved.consumer_states
            for consumer, count in zip(self.consumers, counts.view(np.int64), strict=False):
                consumer.restore(slot, states[:count])
                del states[:count]
        self.rewind(slot, len(tokens))
