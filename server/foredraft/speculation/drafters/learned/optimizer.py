"""Gradient descent in numpy, for heads that are small enough to need nothing more."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_WEIGHT_DECAY = 0.1
_MOMENTUM, _VARIANCE_MEMORY = 0.9, 0.98


class Parameter:
    """It descends by AdamW."""

    def __init__(self, value: Floats, decay: float = _WEIGHT_DECAY) -> None:
        self.value = value
        self._decay = decay
        self._mean, self._square = np.zeros_like(value), np.zeros_like(value)
        self._steps = 0

    def descend(self, gradient: Floats, rate: float) -> None:
        """Overwrites `gradient`: a fresh array for each term would double the time."""
        self._steps += 1
        self._mean *= _MOMENTUM
        self._mean += gradient
        self._square *= _VARIANCE_MEMORY
        self._square += np.square(gradient, out=gradient)
        mean_scale = (1 - _MOMENTUM) / (1 - _MOMENTUM**self._steps)
        square_scale = (1 - _VARIANCE_MEMORY) / (1 - _VARIANCE_MEMORY**self._steps)
        step = np.sqrt(self._square, out=gradient)
        step += 1e-8
        np.divide(self._mean, step, out=step)
        step *= rate * mean_scale / square_scale**0.5
        self.value *= 1 - rate * self._decay
        self.value -= step


def sigmoid_of(values: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values))


def loss_gradient(logits: Floats, labels: NDArray[np.int32], shares: Floats) -> Floats:
    """In place. An example counts for as much of its target as the vocabulary covers."""
    logits -= logits.max(axis=1, keepdims=True)
    # Subnormal probabilities would slow the next product down many times.
    probabilities = np.exp(np.maximum(logits, -30, out=logits), out=logits)
    probabilities *= shares.sum(axis=1, keepdims=True) / probabilities.sum(axis=1, keepdims=True)
    np.subtract.at(probabilities, (np.arange(len(labels))[:, None], labels), shares)
    return probabilities
