"""Adds forecasts to one step's draft, where the most is still to be won."""

from foredraft.contracts.runner import ROOT
from foredraft.speculation.drafter import DraftRequest
from foredraft.speculation.learning.mixer import Forecast

_MOST_DEPTH, _MOST_FORECASTS, _ALTERNATIVES = 4, 4, 4
# About what share of a node's unclaimed chance a forecast wins with its best token.
_USUAL_WIN = 0.25
# Another drafter's token keeps a chance above this, such as one that a grammar forces.
_SURE = 0.95


class Growth:
    def __init__(self, request: DraftRequest, source: str, floor: float) -> None:
        """A token pays for its row above the chance `floor`."""
        self._request, self._source, self._floor = request, source, floor
        self.draft = request.draft
        # Expected tokens, beyond what their rows cost.
        self.gain = 0.0
        self._unopened = {ROOT: 0}
        self._opened = 0

    def _unclaimed(self, node: int) -> float:
        rival = self.draft.likeliest_child(node)
        return self.draft.reached(node) - (0.0 if rival is None else self.draft.acceptance[rival])

    def next_node(self, price: float, *, hopeful: bool = False) -> int | None:
        """The node to forecast after, if that should win more than `price` tokens."""
        node = max(self._unopened, key=self._unclaimed, default=None)
        if node is None or self._opened == _MOST_FORECASTS:
            return None
        # The best token's chance varies widely, so even a low mean sometimes clears the floor.
        unclaimed = self._unclaimed(node)
        win = (2 if hopeful else 1) * _USUAL_WIN * max(0.0, unclaimed - self._floor) ** 2
        return node if win > price * unclaimed else None

    def open(self, node: int) -> tuple[tuple[int, ...], dict[int, float]]:
        """The draft tokens up to the node, and those after it with their chances from there."""
        if not self._opened:
            self.draft = self.draft.copy()
        self._opened += 1
        draft, reached = self.draft, self.draft.reached(node) or 1.0
        below = draft.children.get(node, {})
        others = {token: min(1.0, draft.acceptance[n] / reached) for token, n in below.items()}
        return tuple(draft.tokens[step] for step in draft.path_to(node)), others

    def add(self, parent: int, forecast: Forecast) -> None:
        request, draft, reached = self._request, self.draft, self.draft.reached(parent)
        depth = self._unopened.pop(parent) + 1
        if request.measured:
            self._revise(parent, forecast)
        width = _ALTERNATIVES if request.measured and request.branching else 1
        for place in forecast.chances.argsort()[: -width - 1 : -1].tolist():
            token, chance = forecast.tokens[place], float(forecast.chances[place])
            if reached * chance <= 0.75 * self._floor or chance < request.config.draft_p_min:
                break
            known = draft.child(parent, token)
            before = self._floor if known is None else max(self._floor, draft.acceptance[known])
            node = draft.add(parent, token, self._source, self._source, chance)
            self.gain += max(0.0, draft.acceptance[node] - before)
            if depth < min(_MOST_DEPTH, request.limit):
                self._unopened[node] = depth

    def _revise(self, parent: int, forecast: Forecast) -> None:
        """A forecast starts with the other drafters' tokens, and knows more than they did."""
        draft, reached = self.draft, self.draft.reached(parent)
        nodes = draft.children.get(parent, {}).values()
        for node, chance in zip(nodes, forecast.chances.tolist(), strict=False):
            before, after = draft.acceptance[node], reached * chance
            if before < _SURE * reached:
                draft.revise(node, after)
                if (before > self._floor) != (after > self._floor):
                    self.gain += abs(after - self._floor)
