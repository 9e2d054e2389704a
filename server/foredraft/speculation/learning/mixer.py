"""Weighs what each source of a forecast says of each candidate.

It is a softmax regression whose last outcome is "none of them". It learns from every token that
follows, so its results are chances that the planner can use as they are.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The first weights, fitted to SmolLM2-1.7B's answers. The four columns are without a head and with
# one, each for the first draft token and for later ones. Files keep this order, so add at the end.
_FIRST_WEIGHTS = {
    "constant": (-2.6, -2.2, 0.4, 0.3),
    "head's log chance": (0.0, 0.0, 0.47, 0.5),
    "outside the head's tokens": (0.0, 0.0, 1.1, 1.1),
    "table": (0.7, 0.65, 0.55, 0.0),
    "another drafter has it": (-0.1, 0.1, -0.3, 0.6),
    "that drafter's log odds": (0.75, 0.7, 0.9, 0.7),
    "the last row's logit": (0.5, 0.4, 0.6, 0.4),
    "among the last row's best": (-0.5, -0.8, 0.0, -0.3),
    "repeats the last token": (-1.8, -1.0, -2.2, -1.0),
    "noise": (0.45, 0.4, 0.45, 0.4),
    "followed the last token before": (0.35, 0.45, 0.5, 0.85),
    "aligned with an anchor": (0.35, 0.35, 0.35, 0.4),
    "in the text": (0.4, 0.1, 1.2, 1.0),
    "in the text, by its log share": (0.0, 0.0, -0.6, -0.45),
    "among the last tokens": (-0.4, -0.1, -0.5, -0.3),
    "a rejected row of the last token": (1.1, 0.95, 1.1, 1.1),
    "a rejected row in its place": (0.7, 0.1, 0.85, 0.4),
    "constant, with noise": (-0.3, -0.3, -0.35, -0.3),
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

    def restore(self, weights: NDArray[np.float64]) -> None:
        """Features that are newer than these weights keep their first ones."""
        self.weights[:, : weights.shape[-1]] = weights.reshape(len(self.weights), -1)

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
