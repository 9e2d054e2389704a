"""What each of a runner's slots holds, and the cheapest way to take some of it back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from foredraft.contracts.runner import BatchEntry, PendingPass, Runner, State
from foredraft.kv_cache.capabilities import Capabilities
from foredraft.kv_cache.cell_ledger import CellLedger
from foredraft.kv_cache.saved_state import Checkpoint, SavedSlot

_CHECKPOINTS_PER_SLOT = 6


@dataclass(frozen=True)
class AcceptedRows:
    """The tokens that a slot kept from the last pass, and the rows of the batch that they had."""

    slot: int
    start: int
    tokens: list[int]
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

    def saved_bytes(self, slot: int) -> int: ...

    def save(self, slot: int) -> Sequence[State]: ...

    def restore(self, slot: int, states: Sequence[State]) -> None: ...


class KvCache:
    def __init__(self, runner: Runner, checkpoint_bytes_per_slot: int = 0) -> None:
        self.runner = runner
        self.limits = runner.limits
        self.capabilities = Capabilities.of(runner.limits)
        self.consumers: list[HiddenStateConsumer] = []
        self.tokens: list[list[int]] = [[] for _ in range(self.limits.slots)]
        self.checkpoints: list[list[Checkpoint]] = [[] for _ in range(self.limits.slots)]
        self._checkpoint_bytes = checkpoint_bytes_per_slot
        self._ledger = CellLedger(self.limits.slots)
        self._before_draft: dict[int, Checkpoint] = {}

    def used_cells(self, slots: list[int] | None = None) -> int:
        return self._ledger.used(slots)

    @property
    def free_cells(self) -> int:
        return self.limits.cells - self._ledger.used()

    def prepare(self, entries: Sequence[BatchEntry]) -> None:
        """Saves what `commit` may have to go back to."""
        self._before_draft = {
            entry.slot: self._take_checkpoint(entry.slot)
            for entry in entries
            if entry.rows > len(entry.tokens)
            and entry.start
            and not self.capabilities.can_undo(entry.rows)
        }

    def submit(self, entries: Sequence[BatchEntry]) -> PendingPass:
        return self.runner.submit(entries)

    def notify(
        self, entries: Sequence[BatchEntry], accepted_by_slot: Mapping[int, Sequence[int]]
    ) -> None:
        """Shows the consumers what `commit` is about to keep."""
        if not self.consumers:
            return
        kept, first = [], 0
        for entry in entries:
            accepted, drafted = accepted_by_slot.get(entry.slot, ()), first + len(entry.tokens)
            tokens = [*entry.tokens, *(entry.draft[node] for node in accepted)]
            rows = [*range(first, drafted), *(drafted + node for node in accepted)]
            kept.append(AcceptedRows(entry.slot, entry.start, tokens, rows))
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
        saved = self._before_draft.pop(entry.slot, None)
        if entry.parents is not None:
            self.runner.keep_branch(entry, accepted)
        elif len(held) < entry.start + entry.rows:
            self._go_back(entry.slot, len(held), saved)
        return len(held)

    def rewind(self, slot: int, length: int) -> int:
        """Keeps at most `length` tokens, and returns how many that came to."""
        if length < len(self.tokens[slot]) or length == 0:
            self._go_back(slot, length)
        for consumer in self.consumers:
            consumer.rewind(slot, len(self.tokens[slot]))
        return len(self.tokens[slot])

    def _go_back(self, slot: int, length: int, saved: Checkpoint | None = None) -> None:
        if not self.runner.truncate(slot, length):
            usable = [point for point in self.checkpoints[slot] if point.length <= length]
            saved = saved or (usable[-1] if usable else None)
            if (
                saved is not None
                and self.runner.restore(slot, saved.state, partial=True)
                and self.runner.truncate(slot, saved.length)
            ):
                length = saved.length
            else:
                length = 0
                self.runner.truncate(slot, 0)
        del self.tokens[slot][length:]
        self._ledger.truncate(slot, length)
        self.checkpoints[slot] = [p for p in self.checkpoints[slot] if p.length <= length]

    def reachable(self, held: int, checkpoints: Sequence[Checkpoint], length: int) -> int:
        """How much `rewind(length)` is sure to keep of `held` tokens."""
        if length >= held or self.capabilities.can_trim or held < self.capabilities.trims_below:
            return min(length, held)
        return max((point.length for point in checkpoints if point.length <= length), default=0)

    def checkpoint(self, slot: int) -> None:
        """Lets a later `rewind` come back to here. The first and the latest ones are kept."""
        points = self.checkpoints[slot]
        if points and points[-1].length == len(self.tokens[slot]):
            return
        points.append(self._take_checkpoint(slot))
        while len(points) > _CHECKPOINTS_PER_SLOT or (
            len(points) > 1 and sum(point.state.size for point in points) > self._checkpoint_bytes
        ):
            del points[1 if len(points) > 2 else 0]

    def _take_checkpoint(self, slot: int) -> Checkpoint:
        return Checkpoint(len(self.tokens[slot]), self.runner.save(slot, partial=True))

    def share(self, source: int, target: int, length: int) -> None:
        self.runner.share(source, target, length)
        self.tokens[target] = self.tokens[source][:length]
        self._ledger.share(source, target, length)
        for consumer in self.consumers:
            consumer.share(source, target, length)

    def saved_bytes(self, slot: int) -> int:
        """The size of what `save` would return."""
        size = self.runner.state_size(slot) + sum(p.state.size for p in self.checkpoints[slot])
        return size + sum(consumer.saved_bytes(slot) for consumer in self.consumers)

    def save(self, slot: int) -> SavedSlot:
        return SavedSlot(
            list(self.tokens[slot]),
            self.runner.save(slot, partial=False),
            tuple(self.checkpoints[slot]),
            tuple(consumer.save(slot) for consumer in self.consumers),
        )

    def restore(self, slot: int, saved: SavedSlot) -> None:
        """Fills an empty slot. If llama.cpp refuses the state, the slot stays empty."""
        if not self.runner.restore(slot, saved.state, partial=False):
            self.runner.truncate(slot, 0)
            return
        self.tokens[slot] = list(saved.tokens)
        self.checkpoints[slot] = list(saved.checkpoints)
        self._ledger.append(slot, len(saved.tokens))
        for consumer, states in zip(self.consumers, saved.consumer_states, strict=True):
            consumer.restore(slot, states)
