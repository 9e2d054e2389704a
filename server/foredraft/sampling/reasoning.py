"""Follows the output into and out of its reasoning, and closes that when its budget is spent."""

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from foredraft.contracts.requests import Reasoning
from foredraft.sampling.rows import Row
from foredraft.sampling.trigger import QUOTE_BYTES, is_quoted, past_unquoted


class Phase(Enum):
    # The output so far may yet turn out to open the reasoning.
    UNDECIDED = auto()
    INSIDE = auto()
    OUTSIDE = auto()


class ReasoningWatch:
    def __init__(self, reasoning: Reasoning) -> None:
        self._start = reasoning.start.strip().encode()
        self._ends = [end.encode() for end in reasoning.ends if end]
        self._longest = max(map(len, self._ends), default=0) + QUOTE_BYTES
        self.phase = Phase.UNDECIDED if self._start else Phase.INSIDE
        # Whether reasoning has been closed, and not merely absent.
        self.reasoned = False
        self._tail = b""

    @property
    def is_quoting(self) -> bool:
        return is_quoted(self._tail)

    def closes(self, piece: bytes) -> bool:
        return self.phase is Phase.INSIDE and bool(self._ends_in(self._tail + piece, len(piece)))

    def _ends_in(self, text: bytes, new: int) -> list[int]:
        return [at for end in self._ends if (at := past_unquoted(end, text, new)) is not None]

    def feed(self, piece: bytes) -> int:
        """If the piece closes the reasoning, returns how many of its bytes come after that."""
        text = self._tail + piece
        if self.phase is Phase.UNDECIDED:
            self._tail = text = text.lstrip()
            if text.startswith(self._start):
                self.phase, text = Phase.INSIDE, text[len(self._start) :]
            elif not self._start.startswith(text):
                self.phase = Phase.OUTSIDE
        if self.phase is not Phase.INSIDE:
            return 0
        if found := self._ends_in(text, len(piece)):
            self.phase, self.reasoned = Phase.OUTSIDE, True
            return len(text) - min(found)
        self._tail = text[-self._longest :]
        return 0


class ReasoningBudget:
    """A logits processor, so it sees committed tokens only, and no draft can move the cut."""

    def __init__(self, reasoning: Reasoning, budget: int, pieces: Sequence[bytes]) -> None:
        self._watch = ReasoningWatch(reasoning)
        self._pieces = pieces
        self._left = budget
        self._closing = deque(reasoning.closing)
        self._spent = self._is_spent()

    def _is_spent(self) -> bool:
        return self._watch.phase is Phase.INSIDE and self._left <= 0

    def process(self, logits: Row) -> None:
        if self._spent and self._closing:
            logits.fill(-np.inf)
            logits[self._closing[0]] = 0

    def commit(self, token: int) -> None:
        if self._spent:
            if self._closing:
                self._closing.popleft()
        elif self._watch.phase is not Phase.OUTSIDE:
            self._left -= self._watch.phase is Phase.INSIDE
            self._watch.feed(self._pieces[token])
            self._spent = self._is_spent()
            if self._spent and self._closing and self._watch.is_quoting:
                self._leave_quote()

    def _leave_quote(self) -> None:
        """Right after an opening quote, the closing tag would read as a mention of it."""
        if not self._pieces[self._closing[0]][:1].isspace() and b"\n" in self._pieces:
            self._closing.appendleft(self._pieces.index(b"\n"))
