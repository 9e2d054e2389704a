"""`draft-medusa`: heads on the target's last hidden state guess the next few tokens at once."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.runner import ROOT, Logits
from foredraft.speculation.drafters.payoff import Payoff
from foredraft.speculation.session import Prices, Session

_Floats = NDArray[np.float32]

# Each node is a path of ranks: (1, 0) is head 0's second choice, then head 1's first.
_TREE = ((0,), (1,), (2,), (3,), (0, 0), (0, 1), (1, 0), (0, 0, 0))
# Finer at the low end than a draft model's classes, since most of a tree lies there.
_CLASS_EDGES = (0.03, 0.06, 0.1, 0.15, 0.22, 0.3, 0.4, 0.55, 0.7, 0.85, 0.95)


class Heads(Protocol):
    @property
    def count(self) -> int: ...

    @property
    def tokens(self) -> Sequence[int]:
        """The few that the heads can guess."""

    def features(self, row: Logits) -> _Floats: ...

    def predict(self, features: _Floats, token: int) -> _Floats: ...


class MedusaDrafter:
    """It needs only the row that the last token was drawn from, so it has nothing to cache, to
    roll back or to catch up on. While it stands by, it only copies a few logits a token."""

    name = "draft-medusa"

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._tree = [path for path in _TREE if len(path) <= heads.count]
        self._payoff = Payoff(self.name)
        self._features: dict[Session, _Floats] = {}
        self._seconds = 0.0

    def begin(self, session: Session) -> None:
        def keep(row: Logits) -> None:
            self._features[session] = self._heads.features(row)

        session.row_readers.append(keep)

    def end(self, session: Session) -> None:
        self._features.pop(session, None)
        self._payoff.forget(session)

    def propose(self, sessions: Sequence[Session], prices: Prices) -> None:
        for session in sessions:
            if not self._payoff.should_start(session, prices, self._seconds, 0.0):
                continue
            started = time.perf_counter()
            self._add_tree(
                session, self._heads.predict(self._features[session], session.tokens[-1])
            )
            self._observe(time.perf_counter() - started)

    def _observe(self, seconds: float) -> None:
        """The estimate rises slowly and falls fast: a stall must not put the heads out of work."""
        known = self._seconds or seconds
        weight = 0.05 if seconds > known else 0.3
        self._seconds = known + weight * (min(seconds, 4 * known) - known)

    def _add_tree(self, session: Session, chances: _Floats) -> None:
        ranked: list[list[tuple[int, float]]] = [[] for _ in chances]
        nodes: dict[tuple[int, ...], int] = {(): ROOT}
        for path in self._tree:
            head, rank, parent = len(path) - 1, path[-1], nodes.get(path[:-1])
            if parent is None or head >= session.limit or (rank and not session.branches):
                continue
            while len(ranked[head]) <= rank:
                best = int(chances[head].argmax())
                ranked[head].append((self._heads.tokens[best], float(chances[head, best])))
                chances[head, best] = -1
            token, confidence = ranked[head][rank]
            if confidence >= session.config.draft_p_min:
                nodes[path] = self._guess(session, parent, token, head, confidence)
        if (0,) in nodes:
            self._payoff.track(session, nodes[0,])

    def _guess(
        self, session: Session, parent: int, token: int, head: int, confidence: float
    ) -> int:
        draft, prior = session.draft, confidence
        rival = draft.likeliest_child(parent)
        if draft.child(parent, token) is not None:
            standing, prior = "seconded", (1 + prior) / 2
        elif rival is not None and draft.sources[rival] != self.name:
            standing, prior = "disputed", prior / 2
        else:
            standing = "alone"
        greedy = session.request.sampling.temperature == 0
        key = (self.name, head, bisect_right(_CLASS_EDGES, confidence), standing, greedy)
        return session.guess(parent, token, self.name, key, prior)
