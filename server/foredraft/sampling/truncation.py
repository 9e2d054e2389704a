"""Temperature, then top_k, top_p and min_p. Tokens with equal logits stay or go together."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.events import Logprobs
from foredraft.sampling.noise import Noise
from foredraft.sampling.rows import (
    LOWEST,
    Row,
    Tokens,
    float32_floor,
    kth_largest,
    likeliest,
    total_of,
    weights_of,
)

# Tokens this far below the peak, in units of the temperature, hold most of a real model's mass.
_NEAR = 8.0


class Candidates:
    """The distribution that truncation leaves of a row. `top` is the row's argmax.

    The edge of top_p's nucleus is never looked for, since that takes a sort. A winner of the whole
    row that lies inside the nucleus has won the nucleus too, and one outside it rules out every
    token that is no likelier.
    """

    def __init__(
        self,
        row: Row,
        top: int,
        temperature: float,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        floor: float = LOWEST,
    ) -> None:
        self._row = row
        self._top = top
        self._peak = float(row[top])
        self._temperature = temperature
        self._top_p = top_p
        self._top_k_floor = kth_largest(row, top_k) if 0 < top_k < len(row) else LOWEST
        self._floor = max(floor, self._top_k_floor)
        if min_p > 0:
            min_p_floor = float32_floor(self._peak + temperature * math.log(min_p))
            self._floor = max(self._floor, min_p_floor)

    def sample(self, noise: Noise) -> int:
        floor = self._floor
        while True:
            token = noise.winner(self._row, self._top, self._temperature, floor)
            logit = self._row[token]
            if self._top_p == 1 or logit == self._peak or self._in_nucleus(logit):
                return token
            floor = float(np.nextafter(logit, np.float32(np.inf)))

    def head(self, count: int) -> tuple[Tokens, NDArray[np.float64]]:
        """The likeliest candidates, at most `count`, and their probabilities among themselves."""
        tokens = likeliest(self._row, count)
        tokens = tokens[self._row[tokens] >= self._floor]
        logits = self._row[tokens]
        weights = weights_of(logits, self._peak, self._temperature).astype(np.float64)
        if self._top_p < 1:
            above = (np.cumsum(weights) - weights)[np.searchsorted(-logits, -logits)]
            inside = (above < self._top_p * self._total) | (logits == self._peak)
            tokens, weights = tokens[inside], weights[inside]
        return tokens, weights / weights.sum()

    def logprobs(self, token: int, alternatives: int) -> Logprobs:
        """Among all the candidates, which this has to sort."""
        tokens, probabilities = self.head(int(np.count_nonzero(self._row >= self._floor)))
        normalizer = self._peak / self._temperature - math.log(probabilities[0])

        def logprob(each: int) -> float:
            return min(0.0, float(self._row[each]) / self._temperature - normalizer)

        top = tokens[probabilities > 0][:alternatives].tolist()
        return Logprobs(logprob(token), tuple((each, logprob(each)) for each in top))

    @cached_property
    def _logits(self) -> Row:
        """What top_p takes its share of."""
        if self._top_k_floor == LOWEST:
            return self._row
        return self._row[np.flatnonzero(self._row >= self._top_k_floor)]

    @cached_property
    def _weights(self) -> Row:
        return weights_of(self._logits, self._peak, self._temperature)

    @cached_property
    def _total(self) -> float:
        return total_of(self._weights)

    def _in_nucleus(self, logit: np.float32) -> bool:
        """The tokens near the peak nearly always settle it: the rest only add to the total."""
        edge = float32_floor(self._peak - _NEAR * self._temperature)
        (near,) = (self._logits >= (logit if logit < edge else edge)).nonzero()
        if 16 * len(near) > len(self._logits):
            above = float(np.einsum("i,i->", self._weights, self._logits > logit))
        else:
            logits = self._logits[near]
            weights = weights_of(logits, self._peak, self._temperature)
            above = float(weights[logits > logit].sum())
            if above < self._top_p * float(weights.sum()):
                return True
        return above < self._top_p * self._total
