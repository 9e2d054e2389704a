"""`ngram-mod`: a fixed-size table from an n-gram's hash to the next token, shared by requests."""

from collections.abc import Sequence

import numpy as np

from foredraft.speculation.drafter import DraftRequest, SequenceView
from foredraft.speculation.drafters.ngram import NgramDrafter

_SHARED_BITS = 22
# A table this full answers most lookups with another n-gram's token, so it starts again.
_FULLEST = 0.25


class _Table:
    def __init__(self, bits: int) -> None:
        # Hashes are compared too, so that a collision never shows one cache salt another's text.
        self._hashes = np.zeros(1 << bits, np.int32).data
        self._tokens = np.zeros(1 << bits, np.int32).data
        self._used = 0

    def put(self, value: int, token: int) -> None:
        index = value % len(self._tokens)
        self._used += not self._hashes[index]
        if self._used > _FULLEST * len(self._tokens):
            np.asarray(self._hashes).fill(0)
            self._used = 1
        self._hashes[index], self._tokens[index] = (value >> 32) | 1, token

    def get(self, value: int) -> int | None:
        index = value % len(self._tokens)
        return self._tokens[index] if self._hashes[index] == (value >> 32) | 1 else None


class NgramModDrafter(NgramDrafter):
    name = "ngram-mod"
    default_n = 24
    default_m = 64

    def __init__(self) -> None:
        super().__init__()
        self._table: _Table | None = None
        # By sequence: the salt of its hashes, and how many of its tokens are in the table.
        self._added: dict[SequenceView, tuple[int, int]] = {}

    def begin(self, sequence: SequenceView) -> None:
        request = sequence.request
        salt = hash(
            ("salt", request.cache_salt) if request.use_history else ("request", request.id)
        )
        self._added[sequence] = salt, 0
        self._catch_up(sequence)

    def end(self, sequence: SequenceView) -> None:
        self._catch_up(sequence)
        del self._added[sequence]

    def _catch_up(self, sequence: SequenceView) -> None:
        table = self._table = self._table or _Table(_SHARED_BITS)
        (salt, added), tokens, size = self._added[sequence], sequence.tokens, self.size_n(sequence)
        for position in range(max(added, size), len(tokens)):
            table.put(hash((salt, *tokens[position - size : position])), tokens[position])
        self._added[sequence] = salt, len(tokens)

    def continuation(self, request: DraftRequest, size_m: int) -> Sequence[int]:
        sequence = request.sequence
        size, (salt, _) = self.size_n(sequence), self._added[sequence]
        window = sequence.tokens[-size:]
        while self._table and size <= len(window) < size + min(size_m, request.limit):
            token = self._table.get(hash((salt, *window[-size:])))
            if token is None:
                break
            window.append(token)
        return window[size:]
