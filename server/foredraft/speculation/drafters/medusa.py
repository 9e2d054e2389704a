"""`draft-medusa`: heads on the target's last hidden state draft the next few tokens at once."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.runner import ROOT, Logits
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import Drafter, DraftRequest, Prices, SequenceView, VerifiedRows
from foredraft.speculation.drafters.confidence import standing_of
from foredraft.speculation.drafters.payoff import Payoff

_Floats = NDArray[np.float32]

# Each node is a path of ranks: (1, 0) is head 0's second choice, then head 1's first.
_TREE = ((0,), (1,), (2,), (3,), (0, 0), (0, 1), (1, 0), (0, 0, 0))
# Finer at the low end than a draft model's buckets, since most of a tree lies there.
_BUCKET_EDGES = (0.03, 0.06, 0.1, 0.15, 0.22, 0.3, 0.4, 0.55, 0.7, 0.85, 0.95)


class Heads(Protocol):
    @property
    def count(self) -> int: ...

    @property
    def tokens(self) -> Sequence[int]:
        """The few that the heads can draft."""

    def features(self, row: Logits) -> _Floats: ...

    def predict(self, features: _Floats, token: int) -> _Floats: ...


class MedusaDrafter(Drafter):
    """It needs only the row that the last token was sampled from, so it has nothing to cache, to
    roll back or to catch up on. While it stands by, it only copies a few logits a token."""

    name = "draft-medusa"
    needs_logits = True

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._tree = [path for path in _TREE if len(path) <= heads.count]
        self._payoff = Payoff(self.name)
        self._features: dict[SequenceView, _Floats] = {}
        self._seconds = 0.0

    def observe(self, sequence: SequenceView, rows: VerifiedRows, offered: Draft | None) -> None:
        self._features[sequence] = self._heads.features(rows.values[1 + rows.last])

    def end(self, sequence: SequenceView) -> None:
        self._features.pop(sequence, None)
        self._payoff.forget(sequence)

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        return [self._draft(request, prices) for request in requests]

    def _draft(self, request: DraftRequest, prices: Prices) -> Draft:
        if not self._payoff.should_start(request, prices, self._seconds, 0.0):
            return request.draft
        started, sequence = time.perf_counter(), request.sequence
        chances = self._heads.predict(self._features[sequence], sequence.tokens[-1])
        draft = self._with_tree(request, chances)
        self._observe(time.perf_counter() - started)
        return draft

    def _observe(self, seconds: float) -> None:
        """The estimate rises slowly and falls fast: a stall must not put the heads out of work."""
        known = self._seconds or seconds
        weight = 0.05 if seconds > known else 0.3
        self._seconds = known + weight * (min(seconds, 4 * known) - known)

    def _with_tree(self, request: DraftRequest, chances: _Floats) -> Draft:
        draft, greedy = request.draft.copy(), request.sequence.request.sampling.temperature == 0
        ranked: list[list[tuple[int, float]]] = [[] for _ in chances]
        nodes: dict[tuple[int, ...], int] = {(): ROOT}
        for path in self._tree:
            head, rank, parent = len(path) - 1, path[-1], nodes.get(path[:-1])
            if parent is None or head >= request.limit or (rank and not request.branching):
                continue
            while len(ranked[head]) <= rank:
                best = int(chances[head].argmax())
                ranked[head].append((self._heads.tokens[best], float(chances[head, best])))
                chances[head, best] = -1
            token, confidence = ranked[head][rank]
            if confidence >= request.config.draft_p_min:
                standing, prior = standing_of(draft, parent, token, self.name, confidence, 0.5)
                level = bisect_right(_BUCKET_EDGES, confidence)
                bucket = (self.name, head, level, standing, greedy)
                chance = request.chance(bucket, prior)
                nodes[path] = draft.add(parent, token, self.name, bucket, chance)
        if (0,) in nodes:
            self._payoff.track(draft, nodes[0,])
        return draft
