"""`draft-medusa`: heads on the target's last hidden state draft the next few tokens at once."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.runner import ROOT, Logits
from foredraft.speculation.acceptance import TokenFeatures
from foredraft.speculation.drafter import (
    Drafter,
    DraftRequest,
    Gate,
)

_Floats = NDArray[np.float32]

# Each node is a path of ranks: (1, 0) is head 0's second choice, then head 1's first.
_TREE = ((0,), (1,), (2,), (3,), (0, 0), (0, 1), (1, 0), (0, 0, 0))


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
    roll back or to catch up on."""

    name = "draft-medusa"
    needs_logits = True

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._tree = [path for path in _TREE if len(path) <= heads.count]

    def backlog_seconds(self, request: DraftRequest) -> float | None:
        return 0.0 if request.last_rows else None

    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        for request in requests:
            if rows := request.last_rows:
                features = self._heads.features(rows.values[1 + rows.last])
                self._add_tree(request, self._heads.predict(features, request.sequence.tokens[-1]))

    def _add_tree(self, request: DraftRequest, probabilities: _Floats) -> None:
        sampled = ("sampled",) * (not request.sequence.sampler.is_greedy)
        ranked: list[list[tuple[int, float]]] = [[] for _ in probabilities]
        nodes: dict[tuple[int, ...], int] = {(): ROOT}
        for path in self._tree:
            head, rank, parent = len(path) - 1, path[-1], nodes.get(path[:-1])
            if parent is None or head >= request.limit or (rank and not request.branching):
                continue
            while len(ranked[head]) <= rank:
                best = int(probabilities[head].argmax())
                ranked[head].append((self._heads.tokens[best], float(probabilities[head, best])))
                probabilities[head, best] = -1
            token, confidence = ranked[head][rank]
            if confidence >= request.config.draft_p_min:
                flags = f"head {head}", *sampled
                features = TokenFeatures(self.name, confidence=confidence, flags=flags)
                nodes[path] = request.add(parent, token, features)
