"""What each of a runner's slots holds, and the cheapest way to take some of it back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from foredraft.contracts.runner import Logits, Runner, Span, State
from foredraft.speculation.cell_ledger import CellLedger
from foredraft.speculation.saved_state import Checkpoint, SavedSlot

_CHECKPOINTS_PER_SLOT = 6


@dataclass(frozen=True)
class Kept:
    """The tokens that a slot kept from the last pass, and the rows of the batch that they had."""

    slot: int
    start: int
    tokens: list[int]
    rows: list[int]


class Follower(Protocol):
    """State that shadows the slots, such as a trained head's own cache."""

    def absorb(self, kept: Sequence[Kept]) -> None:
        """Called after every pass, prefill included, while the pass's features can be read.

        A model that rolls back by restoring computes tokens again, so `start` may lie before
        the end of what the follower has already seen.
        """

    def rewind(self, slot: int, length: int) -> None: ...

    def share(self, source: int, target: int, length: int) -> None: ...

    def saved_bytes(self, slot: int) -> int: ...

    def save(self, slot: int) -> Sequence[State]: ...

    def restore(self, slot: int, states: Sequence[State]) -> None: ...


class KvMemory:
    def __init__(self, runner: Runner, checkpoint_bytes_per_slot: int = 0) -> None:
        self.runner = runner
        self.limits = runner.limits
        self.followers: list[Follower] = []
        self.tokens: list[list[int]] = [[] for _ in range(self.limits.slots)]
        self.checkpoints: list[list[Checkpoint]] = [[] for _ in range(self.limits.slots)]
        self._checkpoint_bytes = checkpoint_bytes_per_slot
        self._ledger = CellLedger(self.limits.slots)
        self._before_guesses: dict[int, Checkpoint] = {}

    def used_cells(self, slots: list[int] | None = None) -> int:
        return self._ledger.used(slots)

    @property
    def free_cells(self) -> int:
        return self.limits.cells - self._ledger.used()

    def needs_saving(self, rows: int) -> bool:
        """Whether part of a span of this many rows can only be undone from a saved state."""
        return self.limits.recurrent and rows > self.limits.snapshot_rows

    def prepare(self, spans: Sequence[Span]) -> None:
        """Saves what `commit` may have to go back to."""
        self._before_guesses = {
            span.slot: self._take_checkpoint(span.slot)
            for span in spans
            if span.rows > len(span.tokens) and span.start and self.needs_saving(span.rows)
        }

    def decode(self, spans: Sequence[Span]) -> Logits:
        return self.runner.decode(spans)

    def notify(self, spans: Sequence[Span], paths: Mapping[int, Sequence[int]]) -> None:
        """Shows the followers what `commit` is about to keep."""
        if not self.followers:
            return
        kept, first = [], 0
        for span in spans:
            path, guesses = paths.get(span.slot, ()), first + len(span.tokens)
            tokens = [*span.tokens, *(span.guesses[node] for node in path)]
            rows = [*range(first, guesses), *(guesses + node for node in path)]
            kept.append(Kept(span.slot, span.start, tokens, rows))
            first += span.rows
        for follower in self.followers:
            follower.absorb(kept)

    def commit(self, span: Span, path: Sequence[int] = ()) -> None:
        """Keeps the span's certain tokens and the guesses in `path`.

        Where that takes a restore, the slot ends up shorter, and the next pass catches up.
        """
        held = self.tokens[span.slot]
        held += span.tokens
        held += [span.guesses[node] for node in path]
        self._ledger.append(span.slot, len(held) - span.start)
        saved = self._before_guesses.pop(span.slot, None)
        if span.parents is not None:
            self.runner.keep_branch(span, path)
        elif len(held) < span.start + span.rows:
            self._go_back(span.slot, len(held), saved)

    def rewind(self, slot: int, length: int) -> int:
        """Keeps at most `length` tokens, and returns how many that came to."""
        if length < len(self.tokens[slot]) or length == 0:
            self._go_back(slot, length)
        for follower in self.followers:
            follower.rewind(slot, len(self.tokens[slot]))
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
        rollback = self.limits.rollback
        if length >= held or rollback == "truncate":
            return min(length, held)
        if rollback == "window" and held < self.limits.window:
            return length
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
        for follower in self.followers:
            follower.share(source, target, length)

    def saved_bytes(self, slot: int) -> int:
        """The size of what `save` would return."""
        size = self.runner.state_size(slot) + sum(p.state.size for p in self.checkpoints[slot])
        return size + sum(follower.saved_bytes(slot) for follower in self.followers)

    def save(self, slot: int) -> SavedSlot:
        return SavedSlot(
            list(self.tokens[slot]),
            self.runner.save(slot, partial=False),
            tuple(self.checkpoints[slot]),
            tuple(follower.save(slot) for follower in self.followers),
        )

    def restore(self, slot: int, saved: SavedSlot) -> None:
        """Fills an empty slot. If llama.cpp refuses the state, the slot stays empty."""
        if not self.runner.restore(slot, saved.state, partial=False):
            self.runner.truncate(slot, 0)
            return
        self.tokens[slot] = list(saved.tokens)
        self.checkpoints[slot] = list(saved.checkpoints)
        self._ledger.append(slot, len(saved.tokens))
        for follower, states in zip(self.followers, saved.follower_states, strict=True):
            follower.restore(slot, states)
