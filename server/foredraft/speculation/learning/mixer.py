"""Weighs what the head, the table, the other drafters and the noise say of each candidate.

It is a softmax regression whose last outcome is "none of them". It learns from every token that
follows, so its results are chances that the planner can use as they are.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The first weights, from a replay of SmolLM2-1.7B's answers. The four columns are without a head
# and with one, each for the first draft token and for later ones.
_FIRST_WEIGHTS = {
    "constant": (-2.8, -3.1, 0.8, 0.7),
    "head's log chance": (0.0, 0.0, 0.5, 0.55),
    "outside the head's tokens": (0.0, 0.0, 1.1, 0.9),
    "table": (0.6, 0.8, 0.4, 0.0),
    "another drafter has it": (0.4, 0.3, 0.4, 0.5),
    "that drafter's log odds": (1.0, 0.9, 1.05, 1.05),
    "the last row's logit": (0.45, 0.25, 0.6, 0.4),
    "among the last row's best": (0.1, 0.0, 0.2, 0.0),
    "repeats the last token": (-2.2, -1.5, -2.5, -1.5),
    "noise": (0.6, 0.6, 0.6, 0.6),
}
FEATURES = len(_FIRST_WEIGHTS)
_RATE, _SQUARE_MEMORY = 0.004, 0.995


@dataclass(frozen=True, slots=True)
class Forecast:
    tokens: list[int]
    chances: NDArray[np.float64]
    # [features, tokens], in the order of the weights.
    features: NDArray[np.float64]
    kind: int


class Mixer:
    def __init__(self) -> None:
        self.weights = np.array(list(_FIRST_WEIGHTS.values())).T.copy()
        self._squares = np.ones_like(self.weights)

    def forecast(
        self, tokens: list[int], features: NDArray[np.float64], *, head: bool, later: bool
    ) -> Forecast:
        kind = 2 * head + later
        odds = np.exp(np.minimum(self.weights[kind].dot(features), 30))
        return Forecast(tokens, odds / (1 + odds.sum()), features, kind)

    def learn(self, forecast: Forecast, token: int) -> None:
        gradient = -forecast.features.dot(forecast.chances)
        if token in forecast.tokens:
            gradient += forecast.features[:, forecast.tokens.index(token)]
        squares = self._squares[forecast.kind]
        squares += (1 - _SQUARE_MEMORY) * (gradient * gradient - squares)
        self.weights[forecast.kind] += _RATE * gradient / np.sqrt(squares + 1e-3)
