"""`ngram-mod`: a fixed-size table from an n-gram's hash to the next token, shared by requests."""

from collections.abc import Sequence

import numpy as np

from foredraft.speculation.drafters.ngram import NgramDrafter
from foredraft.speculation.session import Session

_SHARED_BITS = 22
# A table this full answers most lookups with another n-gram's token, so it starts again.
_FULLEST = 0.25


class _Table:
    def __init__(self, bits: int) -> None:
        # Hashes are compared too, so that a collision never shows one scope another's text.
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
        # By session: the salt of its hashes, and how many of its tokens are in the table.
        self._added: dict[Session, tuple[int, int]] = {}

    def begin(self, session: Session) -> None:
        request = session.request
        salt = hash(("scope", request.scope) if request.use_history else ("request", request.id))
        self._added[session] = salt, 0
        self._catch_up(session)

    def end(self, session: Session) -> None:
        self._catch_up(session)
        del self._added[session]

    def _catch_up(self, session: Session) -> None:
        table = self._table = self._table or _Table(_SHARED_BITS)
        (salt, added), tokens, size = self._added[session], session.tokens, self.size_n(session)
        for position in range(max(added, size), len(tokens)):
            table.put(hash((salt, *tokens[position - size : position])), tokens[position])
        self._added[session] = salt, len(tokens)

    def continuation(self, session: Session, size_m: int) -> Sequence[int]:
        size, (salt, _) = self.size_n(session), self._added[session]
        window = session.tokens[-size:]
        while self._table and size <= len(window) < size + min(size_m, session.limit):
            token = self._table.get(hash((salt, *window[-size:])))
            if token is None:
                break
            window.append(token)
        return window[size:]
