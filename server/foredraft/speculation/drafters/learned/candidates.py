"""The candidates for the token after a context, from a learner and the target's last row."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.runner import Logits
from foredraft.speculation.drafter import DraftSampler
from foredraft.speculation.drafters.learned.examples import CONTEXT
from foredraft.speculation.drafters.learned.learner import Learner
from foredraft.speculation.drafters.learned.misses import Miss, votes_of
from foredraft.speculation.drafters.learned.optimizer import Floats
from foredraft.speculation.drafters.learned.shapes import SHAPES

# A vote v counts as log(1 + scale * v).
_VOTE_SCALES = {
    "another drafter's odds": 12,
    "among the last row's best": 30,
    "followed the last token before": 20,
    "a rejected row of the last token": 30,
    "a rejected row in its place": 30,
    "table": 50,
    "repeats the last token": 2,
    "times in the text": 1,
    "lately in the text": 100,
}
_SCALES = np.array(list(_VOTE_SCALES.values()), np.float32)[:, None]
_OF_CANDIDATE = (
    "log share",
    "the last row's logit",
    "noise",
    "head's log probability",
    "head knows it",
)
_OF_CONTEXT = (
    "constant",
    "there is a head",
    "there is noise",
    "after a draft token",
    "after several",
    "the last row's entropy",
    "the head's best log probability",
    "the best odds of another drafter",
    "the last token's log share",
    "the last token's logit",
    "the last token's times in the text",
)
# What the reranker is shown, in order. A change here needs `benchmarks/fit_reranker.py`.
FEATURES = (
    *_VOTE_SCALES,
    *_OF_CANDIDATE,
    *SHAPES,
    *_OF_CONTEXT,
    *(f"the last token {shape}" for shape in SHAPES),
)
_SHARE, _LOGIT, _NOISE, _HEAD, _KNOWN, _SHAPE = range(len(_SCALES), len(_SCALES) + 6)
_ODDS, _CONTEXT = 0, _SHAPE + len(SHAPES)
_ONE_HOT = np.eye(len(SHAPES), dtype=np.float32)

# The head's candidates have this probability at least. Noise can lift a token from further down.
_FROM_HEAD, _FROM_HEAD_WITH_NOISE = 0.005, 0.002
_FROM_TABLE = 6
# With twice as many, BLAS would wake its threads, which get in the way of the next pass.
_MOST_CANDIDATES = 64
_LEAST_PROBABILITY = 1e-4
# A logit counts down to this far below its row's peak.
_LOWEST_GAP = -20.0
# A longer text's counts are scaled down to this length, since most tokens come up in it.
_USUAL_LENGTH, _MOST_TIMES = 1000, 30
# So much of a long prompt is read, from its end, and so many places of a token vote.
_MOST_READ, _FOLLOWED = 16_384, 16


class Occurrences:
    """Where each token stands in a sequence's text. It follows `tokens` as they grow."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._first = self._read = max(0, len(tokens) - _MOST_READ)
        self.places: dict[int, list[int]] = {}

    @property
    def length(self) -> int:
        """How many tokens `places` covers."""
        return self._read - self._first

    def catch_up(self) -> None:
        for place in range(self._read, len(self.tokens)):
            self.places.setdefault(self.tokens[place], []).append(place)
        self._read = len(self.tokens)

    def following(self, token: int) -> dict[int, float]:
        """What came right after it lately, with shares that add up to less the less is known."""
        places = self.places.get(token, [])[-_FOLLOWED:]
        after = [self.tokens[place + 1] for place in places if place + 1 < self._read]
        # An image's cells are negative.
        return {each: n / (1 + len(after)) for each, n in Counter(after).items() if each >= 0}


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


class CandidateGenerator:
    """For one sequence, in one step."""

    def __init__(
        self,
        learner: Learner,
        row: LastRow,
        text: Occurrences,
        sampler: DraftSampler,
        since: int,
        shapes: NDArray[np.uint8],
    ) -> None:
        """`since` is the number of the sequence's first example."""
        self._learner, self._row, self._text = learner, row, text
        self._sampler, self._since, self._shapes = sampler, since, shapes
        self._head = head = learner.head
        self._state = head.state_of(row.probed) if head and row.probed is not None else None
        text.catch_up()
        self._best = {token: math.exp(row.logits[token]) for token in row.best}

    def features(
        self, context: list[int], ahead: Sequence[int], others: Mapping[int, float]
    ) -> tuple[list[int], Floats]:
        """`others` are the tokens that other drafters have there, with their probabilities.
        Returns the candidates, those first, and a column of features for each."""
        learner, head, last = self._learner, self._head, context[0]
        # Beside a head the table adds little, which is worth its time only for the first token.
        table = {} if head and ahead else learner.examples.look_up(context, self._since)
        odds = {token: probability / (1.02 - probability) for token, probability in others.items()}
        missed = votes_of(self._row.misses, last, len(ahead), learner.basis)
        likely: list[int] = sorted(table, key=table.__getitem__)[-_FROM_TABLE:]
        if head:
            probabilities = head.predict(self._state, context, len(ahead))
            least = _FROM_HEAD if self._sampler.is_greedy else _FROM_HEAD_WITH_NOISE
            likely += head.frame.tokens[probabilities >= least].tolist()
        first = (odds, self._best, self._text.following(last), *missed)
        tokens = list(dict.fromkeys(chain(*first, likely)))[: max(_MOST_CANDIDATES, len(others))]
        ids = np.array(tokens, np.intp)
        features = np.zeros((len(FEATURES), len(tokens)), np.float32)
        self._fill_votes(features[:_SHARE], tokens, (*first, table, {last: 1.0}))
        features[_SHARE] = np.log(learner.shares_of(ids))
        features[_LOGIT] = np.fmax(self._row.logits.take(ids, mode="clip"), _LOWEST_GAP)
        features[_NOISE] = self._sampler.noise_of(ids, len(ahead))
        if head:
            places = head.places.take(ids, mode="clip")
            features[_KNOWN] = known = places >= 0
            features[_HEAD] = np.log1p(probabilities.take(places) * known / _LEAST_PROBABILITY)
        features[_SHAPE:_CONTEXT] = _ONE_HOT.take(self._shapes.take(ids, mode="clip"), axis=1)
        features[_CONTEXT:].T[:] = self._of_context(last, len(ahead), features)
        return tokens, features

    def _fill_votes(
        self, rows: Floats, tokens: list[int], sources: Sequence[Mapping[int, float]]
    ) -> None:
        """A row for each source, and two for the tokens' places in the text."""
        columns = dict(zip(tokens, range(len(tokens)), strict=True))
        cells = {
            number * len(tokens) + columns[token]: votes[token]
            for number, votes in enumerate(sources)
            if votes
            for token in columns.keys() & votes.keys()
        }
        rows.put(list(cells), list(cells.values()))
        end, found = len(self._text.tokens), list(map(self._text.places.get, tokens))
        each = min(1.0, _USUAL_LENGTH / self._text.length)
        rows[-2] = [min(each * len(places), _MOST_TIMES) if places else 0 for places in found]
        rows[-1] = [1 / (end - places[-1]) if places else 0 for places in found]
        np.log1p(rows * _SCALES, out=rows)

    def _of_context(self, last: int, depth: int, features: Floats) -> list[float]:
        logits, shape = self._row.logits, self._shapes[min(last, len(self._shapes) - 1)]
        return [
            1.0,
            bool(self._head),
            not self._sampler.is_greedy,
            depth > 0,
            depth > 1,
            math.log(sum(self._best.values())),
            features[_HEAD].max(),
            features[_ODDS].max(),
            math.log(self._learner.share_of(last)),
            max(float(logits[min(last, len(logits) - 1)]), _LOWEST_GAP),
            math.log1p(min(len(self._text.places.get(last, ())), _MOST_TIMES)),
            *_ONE_HOT[shape].tolist(),
        ]
