"""Forecasts the token after a context, from a learner and the row of the last sampled token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from foredraft.contracts.runner import Logits
from foredraft.speculation.drafter import DraftSampler
from foredraft.speculation.learning.descent import Floats
from foredraft.speculation.learning.examples import CONTEXT
from foredraft.speculation.learning.learner import Learner
from foredraft.speculation.learning.mentions import Mentions
from foredraft.speculation.learning.misses import Miss, votes_of
from foredraft.speculation.learning.mixer import FEATURES, Forecast

# The head's candidates have this chance at least. Noise can lift a token from further down.
_FROM_HEAD, _FROM_HEAD_WITH_NOISE = 0.008, 0.003
# How many candidates come from each of the sources that vote.
_FROM_VOTES = 4
# A vote v counts as log(1 + scale * v): the table's, the text's two and the rejected rows' two.
_VOTE_FEATURES, _VOTE_SCALES = (3, 10, 11, 15, 16), (50, 20, 4, 30, 30)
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
    # The rows that its pass rejected.
    misses: list[Miss] = field(default_factory=list)


def context_of(tokens: Sequence[int], ahead: Sequence[int] = ()) -> list[int]:
    """The last tokens, the latest first. An image's cells count as token 0."""
    latest = [max(token, 0) for token in (*tokens[-CONTEXT:], *ahead)[: -CONTEXT - 1 : -1]]
    return latest + [0] * (CONTEXT - len(latest))


class Forecaster:
    """For one sequence, in one step."""

    def __init__(
        self, learner: Learner, row: LastRow, mentions: Mentions, sampler: DraftSampler, since: int
    ) -> None:
        """`since` is the number of the sequence's first example."""
        self._learner, self._row, self._mentions = learner, row, mentions
        self._sampler, self._since = sampler, since
        self._head = head = learner.head
        self._state = head.state_of(row.probed) if head and row.probed is not None else None

    def forecast(
        self, context: list[int], ahead: Sequence[int], others: Mapping[int, float]
    ) -> Forecast:
        """`others` are the tokens that other drafters have there, with their chances."""
        learner, head, row = self._learner, self._head, self._row
        # Beside a head the table adds little, which is worth its time only for the first token.
        table = {} if head and ahead else learner.examples.look_up(context, self._since)
        text = self._mentions.votes(ahead)
        missed = votes_of(row.misses, context[0], len(ahead), learner.basis)
        sources = (table, text.following, text.aligned, *missed)
        tokens = [*others, *row.best]
        for votes in sources:
            tokens += sorted(votes, key=votes.__getitem__)[-_FROM_VOTES:]
        if head:
            chances = head.predict(self._state, context, len(ahead))
            least = _FROM_HEAD if self._sampler.is_greedy else _FROM_HEAD_WITH_NOISE
            tokens += head.frame.tokens[chances >= least].tolist()
        tokens = list(dict.fromkeys(tokens))
        ids, features = np.array(tokens, np.intp), np.zeros((FEATURES, len(tokens)))
        features[0] = 1
        if head:
            places = np.array([head.places.get(token, -1) for token in tokens])
            features[2] = outside = places < 0
            features[1] = np.log(np.where(outside, 0, chances[places]) + _LEAST_CHANCE)
        for feature, scale, votes in zip(_VOTE_FEATURES, _VOTE_SCALES, sources, strict=True):
            if votes:
                features[feature] = [math.log1p(scale * votes.get(t, 0.0)) for t in tokens]
        features[4, : len(others)] = 1
        features[5, : len(others)] = [math.log1p(12 * p / (1.02 - p)) for p in others.values()]
        features[6] = np.fmax(row.logits.take(ids, mode="clip"), _LOWEST_GAP) / _GAP_UNIT
        features[7] = [token in row.best for token in tokens]
        features[8] = ids == context[0]
        features[9] = self._sampler.noise_of(ids, len(ahead))
        features[12] = [token in self._mentions.places for token in tokens]
        features[13] = features[12] * np.log(1e4 * learner.shares_of(ids)) / 3
        features[14] = [token in text.latest for token in tokens]
        features[17] = not self._sampler.is_greedy
        return learner.mixer.forecast(tokens, features, head=bool(head), later=bool(ahead))
