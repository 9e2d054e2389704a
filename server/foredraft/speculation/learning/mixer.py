"""Weighs what is known of each candidate.

It is a softmax over the candidates and "none of them", with one hidden layer. The weights come from
`benchmarks/fit_mixer.py`. The output layer is corrected at every token that follows, so its results
are chances that the planner can use as they are.
"""

import json
import zlib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from foredraft.speculation.learning.descent import Floats

WEIGHTS_FILE = "mixer.json"
# The output layer is kept apart without a head and with one, for first draft tokens and for later.
_KINDS = 4
_RATE, _SQUARE_MEMORY = 0.0005, 0.995


@dataclass(frozen=True)
class Network:
    features: tuple[str, ...]
    # [hidden units, features]
    hidden: Floats
    # For the features, and then for the hidden units.
    output: Floats
    # Corrections to other weights are of no use to these.
    checksum: int


@cache
def fitted_network() -> Network:
    text = (files(__package__) / WEIGHTS_FILE).read_text("utf-8")
    document = json.loads(text)
    direct, *hidden = np.array(list(document["features"].values()), np.float32).T
    output = np.array([*direct, *document["hidden units"]], np.float32)
    return Network(tuple(document["features"]), np.array(hidden), output, zlib.crc32(text.encode()))


@dataclass(frozen=True, slots=True)
class Forecast:
    tokens: list[int]
    chances: Floats
    # [features and then hidden units, tokens]
    activations: Floats
    kind: int


class Mixer:
    def __init__(self) -> None:
        self._network = fitted_network()
        self.weights = np.tile(self._network.output, (_KINDS, 1))
        self._squares = np.ones_like(self.weights)

    def stored(self) -> dict[str, NDArray[np.generic]]:
        return {"mixer": self.weights.copy(), "mixer.checksum": np.array(self._network.checksum)}

    def restore(self, weights: Floats, checksum: int) -> None:
        """Corrections to other fitted weights are dropped. A few answers teach them again."""
        if checksum == self._network.checksum:
            self.weights[:] = weights.reshape(self.weights.shape)

    def forecast(self, tokens: list[int], features: Floats, *, head: bool, later: bool) -> Forecast:
        kind = 2 * head + later
        activations = np.concatenate([features, np.maximum(self._network.hidden.dot(features), 0)])
        odds = np.exp(np.minimum(self.weights[kind].dot(activations), 30))
        return Forecast(tokens, odds / (1 + odds.sum()), activations, kind)

    def learn(self, forecast: Forecast, token: int) -> None:
        gradient = -forecast.activations.dot(forecast.chances)
        if token in forecast.tokens:
            gradient += forecast.activations[:, forecast.tokens.index(token)]
        squares = self._squares[forecast.kind]
        squares += (1 - _SQUARE_MEMORY) * (gradient * gradient - squares)
        self.weights[forecast.kind] += _RATE * gradient / np.sqrt(squares + 1e-3)
