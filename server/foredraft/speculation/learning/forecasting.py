"""Forecasts the token after a context, from a learner and the row of the last sampled token."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from foredraft.contracts.runner import Logits
from foredraft.speculation.drafter import DraftSampler
from foredraft.speculation.learning.descent import Floats
from foredraft.speculation.learning.examples import CONTEXT
from foredraft.speculation.learning.learner import Learner
from foredraft.speculation.learning.mixer import FEATURES, Forecast

# How many candidates come from each source. Noise can lift a token from further down.
_FROM_HEAD, _FROM_HEAD_WITH_NOISE, _FROM_TABLE = 10, 28, 5
_LEAST_CHANCE = 1e-4
# A logit counts down to this far below its row's peak, in units of this.
_LOWEST_GAP, _GAP_UNIT = -25.0, 5.0


@dataclass
class LastRow:
    """The target's row that the last token was sampled from. What it nearly chose there often
    comes next."""

    # Less their peak.
    logits: Logits
    best: list[int] = field(default_factory=list)
    # None where the device returns only top candidates.
    probed: Floats | None = None


def context_of(tokens: Sequence[int], ahead: Sequence[int] = ()) -> list[int]:
    """The last tokens, the latest first. An image's cells count as token 0."""
    latest = [max(token, 0) for token in (*tokens[-CONTEXT:], *ahead)[: -CONTEXT - 1 : -1]]
    return latest + [0] * (CONTEXT - len(latest))


class Forecaster:
    """For one sequence, in one step."""

    def __init__(self, learner: Learner, row: LastRow, sampler: DraftSampler, since: int) -> None:
        """`since` is the number of the sequence's first example."""
        self._learner, self._row, self._sampler, self._since = learner, row, sampler, since
        self._head = head = learner.head
        self._state = head.state_of(row.probed) if head and row.probed is not None else None

    def forecast(
        self, context: list[int], ahead: Sequence[int], others: Mapping[int, float]
    ) -> Forecast:
        """`others` are the tokens that other drafters have there, with their chances."""
        head, row = self._head, self._row
        # Beside a head the table adds little, which is worth its time only for the first token.
        table = {} if head and ahead else self._learner.examples.look_up(context, self._since)
        tokens = [*others, *heapq.nlargest(_FROM_TABLE, table, key=table.__getitem__), *row.best]
        if head:
            chances = head.predict(self._state, context, len(ahead))
            wanted = _FROM_HEAD if self._sampler.is_greedy else _FROM_HEAD_WITH_NOISE
            best = chances.argpartition(-min(wanted, len(chances)))[-wanted:]
            tokens += head.frame.tokens[best].tolist()
        tokens = list(dict.fromkeys(tokens))
        ids, features = np.array(tokens, np.intp), np.zeros((FEATURES, len(tokens)))
        features[0] = 1
        if head:
            places = np.array([head.places.get(token, -1) for token in tokens])
            features[2] = outside = places < 0
            features[1] = np.log(np.where(outside, 0, chances[places]) + _LEAST_CHANCE)
        if table:
            features[3] = np.log1p(50 * np.array([table.get(token, 0) for token in tokens]))
        features[4, : len(others)] = 1
        features[5, : len(others)] = [math.log1p(12 * p / (1.02 - p)) for p in others.values()]
        features[6] = np.fmax(row.logits.take(ids, mode="clip"), _LOWEST_GAP) / _GAP_UNIT
        features[7] = [token in row.best for token in tokens]
        features[8] = ids == context[0]
        features[9] = self._sampler.noise_of(ids, len(ahead))
        return self._learner.mixer.forecast(tokens, features, head=bool(head), later=bool(ahead))
