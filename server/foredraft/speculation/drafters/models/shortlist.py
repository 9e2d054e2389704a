"""The likely part of the vocabulary, which is all that a draft model or head needs to score.

Tokenizers number their tokens from common to rare, and put special ones first or last. So a
shortlist is the vocabulary's start, its end, and the tokens that the sequence has had.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.cost_model import RunningMean
from foredraft.llama.kernels import PANEL, scoring_only
from foredraft.speculation.drafter import DraftRequest, SequenceView

# The start is the smallest of these shares that has left out few of the sequence's latest tokens.
# In a language whose tokens come late, that is the whole vocabulary.
_SHARES = (0.125, 0.25, 0.5)
_MOST_MISSED, _MEMORY = 0.05, 256
# An answer may be of another kind than its prompt, which therefore counts as this many tokens old.
_PROMPT_AGE = 2 * _MEMORY
_SPECIAL_TOKENS = 1024


class _Shortlist:
    def __init__(self, panels: int) -> None:
        self.seen = np.zeros(panels, np.bool_)
        self.seen[-_SPECIAL_TOKENS // PANEL :] = True
        # By the panels of a start: the share of tokens that it missed, which is none at first.
        self._missed = {int(share * panels): RunningMean(_MEMORY) for share in _SHARES}
        for missed in self._missed.values():
            missed.add(0.0, _MEMORY)
        self._read = 0

    def follow(self, tokens: Sequence[int]) -> int:
        """Notes the new tokens, and returns how many panels the start should have."""
        last, recent = len(self.seen) - 1, max(self._read, len(tokens) - _MEMORY)
        if recent > self._read:
            self.seen[(np.array(tokens[self._read : recent]) // PANEL).clip(0, last)] = True
        for token in tokens[recent:]:
            panel = max(0, min(token // PANEL, last))
            is_new, self.seen[panel] = not self.seen[panel], True
            for start, missed in self._missed.items():
                missed.observe(is_new and panel >= start)
        for missed in () if self._read else self._missed.values():
            missed.fade(_PROMPT_AGE)
        self._read = len(tokens)
        fitting = (start for start, missed in self._missed.items() if missed.mean() < _MOST_MISSED)
        return next(fitting, len(self.seen))


class Shortlists:
    def __init__(self, vocabulary_size: int, drafted: NDArray[np.int64] | None = None) -> None:
        """`drafted` has the token of each row of an output layer that leaves some out."""
        self._size = vocabulary_size
        self._panel_of_row = None if drafted is None else drafted // PANEL
        self._lists: dict[SequenceView, _Shortlist] = {}

    def forget(self, sequence: SequenceView) -> None:
        self._lists.pop(sequence, None)

    @contextmanager
    def applied(self, requests: Sequence[DraftRequest]) -> Iterator[None]:
        """For the drafter's passes."""
        wanted = np.zeros(-(-self._size // PANEL), np.bool_)
        for request in requests:
            sequence = request.sequence
            if sequence not in self._lists:
                self._lists[sequence] = _Shortlist(len(wanted))
            start = self._lists[sequence].follow(sequence.tokens)
            wanted[:start] = True
            wanted |= self._lists[sequence].seen
            wanted[[t // PANEL for t in request.draft.tokens if t < self._size]] = True
        rows = self._size
        if self._panel_of_row is not None:
            rows = len(self._panel_of_row)
            wanted = np.logical_or.reduceat(wanted[self._panel_of_row], np.arange(0, rows, PANEL))
        with scoring_only(np.flatnonzero(wanted), rows):
            yield
