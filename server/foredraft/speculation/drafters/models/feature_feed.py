"""Keeps a trained head's cache in step with the target's, as late as possible."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import Features, State
from foredraft.kv_cache.cache import AcceptedRows
from foredraft.kv_cache.tokens import common_prefix
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner
from foredraft.speculation.drafter import SequenceView

_log = logging.getLogger("foredraft.engine")

# What all slots together, and each alone, may hold of features that the head has not seen.
_BACKLOG_BYTES, _BACKLOG_ROWS = 512 << 20, 1024
# With fewer rows than this to feed, looking for a slot that has them already is not worth it.
_WORTH_SHARING = 32


@dataclass(frozen=True)
class Rows:
    """The features of a slot's tokens from `start` on. `tokens` is its whole text."""

    slot: int
    start: int
    features: Features
    tokens: Sequence[int]


@dataclass
class _Trail:
    """The head has cells for a slot's rows from `first` to `fed`; the backlog runs on to `end`."""

    first: int = 0
    fed: int = 0
    end: int = 0
    backlog: deque[Features] = field(default_factory=deque)
    # The same for slots that were forked from one another.
    family: object = field(default_factory=object)

    def take(self, count: int) -> list[Features]:
        parts: list[Features] = []
        self.fed += count
        while count:
            part = self.backlog.popleft()
            if len(part) > count:
                self.backlog.appendleft(part[count:])
            parts.append(part[:count])
            count -= len(parts[-1])
        return parts

    def cut(self, length: int) -> None:
        while self.backlog and self.end > length:
            part = self.backlog.pop()
            self.end -= len(part)
            if self.end < length:
                self.backlog.append(part[: length - self.end])
                self.end = length
        self.first, self.fed, self.end = (min(n, length) for n in (self.first, self.fed, self.end))


class FeatureFeed:
    """A `HiddenStateConsumer` that only copies features. The head sees them when it is about to
    draft, so one that sits out costs no passes.

    Features that stay on a device last only until the target's next pass, so a head that is in use
    and up to date takes those at once.

    Where features were never kept, or had to be dropped, the head starts again after the gap. It
    then knows less of the context, which can cost it acceptance and nothing else.
    """

    def __init__(
        self,
        head: HeadRunner,
        aux: AuxHiddenStates,
        held: Sequence[list[int]],
        write: Callable[[Sequence[Rows]], None],
        offset: int,
    ) -> None:
        """`held` is the target's tokens by slot. `write` puts row n at position n + `offset`."""
        self._head = head
        self._aux = aux
        self._held = held
        self._write = write
        self._offset = offset
        self._chunk = head.limits.batch_rows - offset
        self._trails = [_Trail() for _ in held]
        self._most_rows = max(1, min(_BACKLOG_ROWS, _BACKLOG_BYTES // len(held) // aux.width // 4))
        # The running requests that have this head turned on.
        self.sequences: set[SequenceView] = set()
        # Whether a backlog that outgrows its bound is fed to the head, or dropped.
        self.in_use = True
        self.warnings: list[str] = []

    def behind(self, sequence: SequenceView) -> int | None:
        """The rows to feed before the head can draft. None if the latest ones are missing."""
        trail = self._trails[sequence.slot]
        return trail.end - trail.fed if trail.end == len(sequence.tokens) - 1 else None

    def catch_up(self, sequence: SequenceView, leave: int) -> None:
        """Feeds all but the last `leave` rows."""
        trail = self._trails[sequence.slot]
        if trail.end - trail.fed > leave + _WORTH_SHARING:
            self._share_with_family(sequence, trail.end - leave)
        while (count := min(trail.end - trail.fed - leave, self._chunk)) > 0:
            self._write([self.take(sequence, count)])

    def take(self, sequence: SequenceView, count: int | None = None) -> Rows:
        """The oldest rows of the backlog, or all of them, which the caller must write."""
        trail = self._trails[sequence.slot]
        start = trail.fed
        features = np.concatenate(trail.take(count or trail.end - start))
        return Rows(sequence.slot, start, features, sequence.tokens)

    def latest(self, sequence: SequenceView) -> Rows:
        """The backlog's last row, which stays in it."""
        trail = self._trails[sequence.slot]
        return Rows(sequence.slot, trail.end - 1, trail.backlog[-1][-1:], sequence.tokens)

    def drop_draft(self, slot: int) -> None:
        trail = self._trails[slot]
        self._head.truncate(slot, trail.fed + self._offset if trail.fed > trail.first else 0)

    def recover(self, failed: Sequence[SequenceView], error: ModelFailedError) -> None:
        """After a failed pass, which usually means a full cache: frees what can be spared."""
        _log.warning("The draft head failed, and goes on without its context: %s", error)
        spared = {sequence.slot for sequence in self.sequences.difference(failed)}
        for slot in set(range(len(self._trails))) - spared:
            self._forget_cells(slot)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """The target's cache calls its consumers in the middle of work that must go on."""
        try:
            yield
        except Exception as error:
            _log.exception("The draft head failed, and goes on without its context.")
            self.warnings[:] = [
                f"The draft head failed with {type(error).__name__}, and went on without its "
                "context. The log has the details."
            ]
            self._trails = [_Trail() for _ in self._held]
            with suppress(Exception):
                for slot in range(len(self._trails)):
                    self._head.truncate(slot, 0)

    def _forget_cells(self, slot: int) -> None:
        self._trails[slot].first = self._trails[slot].fed
        self._head.truncate(slot, 0)

    def _share_with_family(self, sequence: SequenceView, most: int) -> None:
        """Slots that were forked before the head saw their prefix should not each feed it."""
        trail = self._trails[sequence.slot]
        for slot, other in enumerate(self._trails):
            if other.family is not trail.family or other.first > trail.first:
                continue
            # A row may be paired with the token after it.
            fed = min(other.fed, common_prefix(self._held[slot], sequence.tokens) - 1, most)
            if fed > trail.fed:
                self._head.truncate(sequence.slot, 0)
                self._head.share(slot, sequence.slot, fed + self._offset)
                trail.first = other.first
                trail.take(fed - trail.fed)

    def absorb(self, kept: Sequence[AcceptedRows]) -> None:
        with self._contained():
            served = {sequence.slot: sequence for sequence in self.sequences}
            for part in kept:
                if part.slot not in served:
                    continue
                trail = self._trails[part.slot]
                if part.start > trail.end:
                    trail = self._trails[part.slot] = _Trail(part.start, part.start, part.start)
                    self._head.truncate(part.slot, 0)
                rows = part.rows[trail.end - part.start :]
                if self._aux.rows_on_device and self.in_use and trail.fed == trail.end:
                    rows = rows[self._feed_on_device(served[part.slot], rows) :]
                if rows and not self._aux.readable:
                    trail.fed = trail.end = trail.end + len(rows)
                    self._forget_cells(part.slot)
                elif rows:
                    trail.backlog.append(self._aux.read(rows))
                    trail.end += len(rows)
                if trail.end - trail.fed > self._most_rows:
                    self._shorten_backlog(served[part.slot])

    def _feed_on_device(self, sequence: SequenceView, rows: list[int]) -> int:
        """Returns how many of the rows the head has taken."""
        trail, tokens, paired = self._trails[sequence.slot], sequence.tokens, bool(self._offset)
        start = trail.end
        # A head that pairs a row with the next token drafts from the latest pair.
        end = min(start + len(rows), len(tokens) - 2) if paired else start + len(rows)
        try:
            if paired and not start and end > 0:
                self._write([Rows(sequence.slot, 0, self._aux.read(rows[:1]), tokens)])
                trail.fed = trail.end = 1
            while (first := trail.end) < end:
                last = min(end, first + self._chunk)
                self._head.write_device_rows(
                    sequence.slot,
                    first + self._offset,
                    rows[first - start : last - start],
                    tokens[first + 1 : last + 1] if paired else None,
                )
                trail.fed = trail.end = last
        except ModelFailedError as error:
            self.recover([sequence], error)
        return trail.end - start

    def _shorten_backlog(self, sequence: SequenceView) -> None:
        trail = self._trails[sequence.slot]
        if not self.in_use:
            trail.take(trail.end - trail.fed - (self._most_rows + 1) // 2)
            self._forget_cells(sequence.slot)
            return
        try:
            self.catch_up(sequence, 1)
        except ModelFailedError as error:
            self.recover([sequence], error)

    def rewind(self, slot: int, length: int) -> None:
        """A head that pairs a row with the next token keeps one cell of the old continuation:
        that row's features are gone, and one cell is not worth a pass of the target."""
        with self._contained():
            trail = self._trails[slot]
            trail.cut(length)
            self.drop_draft(slot)
            if not length:
                trail.family = object()

    def share(self, source: int, target: int, length: int) -> None:
        with self._contained():
            trail = self._trails[source]
            copy = _Trail(trail.first, trail.fed, trail.end, trail.backlog.copy(), trail.family)
            copy.cut(length)
            self._trails[target] = copy
            if copy.fed > copy.first:
                self._head.share(source, target, copy.fed + self._offset)

    def save(self, slot: int) -> Sequence[State]:
        with self._contained():
            trail = self._trails[slot]
            marks = np.array([trail.first, trail.fed, trail.end], np.int64).view(np.uint8)
            own = [marks, *(part.reshape(-1).view(np.uint8) for part in trail.backlog)]
            return [self._head.save(slot, partial=False), *own]
        return ()

    def restore(self, slot: int, states: Sequence[State]) -> None:
        with self._contained():
            if not states:
                return
            cells, marks, *backlog = states
            first, fed, end = marks.view(np.int64).tolist()
            parts = deque(part.view(np.float32).reshape(-1, self._aux.width) for part in backlog)
            self._trails[slot] = _Trail(first, fed, end, parts)
            if fed > first and not self._head.restore(slot, cells, partial=False):
                self._forget_cells(slot)
