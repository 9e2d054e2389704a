"""Arithmetic on a row of logits. Nothing here sorts a whole row or calls BLAS."""

import math

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.events import Logprobs

Row = NDArray[np.float32]
Tokens = NDArray[np.intp]

LARGEST = float(np.finfo(np.float32).max)
# As a floor, it admits every token that is not banned.
LOWEST = -LARGEST
# A colder sample is greedy, and a hotter one is no more even.
COLDEST, HOTTEST = 1e-6, 1e9
_COLUMNS = 2048


def float32_floor(value: float) -> float:
    """The largest finite float32 that is not above `value`."""
    rounded = np.float32(max(value, LOWEST))
    if float(rounded) > value > LOWEST:
        return float(np.nextafter(rounded, np.float32(LOWEST)))
    return float(rounded)


def weights_of(logits: Row, peak: float, temperature: float = 1.0) -> Row:
    """Probabilities, scaled so that a logit of `peak` has 1."""
    weights = logits - np.float32(peak)
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    np.exp(weights, out=weights)
    return weights


def total_of(weights: Row) -> float:
    """Adding whole lines of a table is over twice as quick as `sum`, and as exact as needed."""
    whole = len(weights) - len(weights) % _COLUMNS
    return float(weights[:whole].reshape(-1, _COLUMNS).sum(axis=0).sum() + weights[whole:].sum())


def kth_largest(row: Row, k: int) -> float:
    """`LOWEST` when fewer than `k` tokens are possible."""
    if 4 * k <= _COLUMNS <= len(row) // 4:
        # k columns each hold a logit as high as the k-th largest column maximum.
        maxima = row[: len(row) - len(row) % _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
        row = row[np.flatnonzero(row >= max(np.partition(maxima, -k)[-k], LOWEST))]
    if k > len(row):
        return LOWEST
    return max(float(np.partition(row, -k)[-k]), LOWEST)


def likeliest(row: Row, count: int) -> Tokens:
    """At most `count` possible tokens, likeliest first. The lower id wins a tie."""
    least = kth_largest(row, count)
    above = np.flatnonzero(row > least)
    tokens = np.concatenate([above, np.flatnonzero(row == least)[: count - len(above)]])
    return tokens[np.argsort(-row[tokens], kind="stable")]


def logprobs_of(row: Row, token: int, alternatives: int) -> Logprobs:
    peak = float(row.max())
    normalizer = peak + math.log(total_of(weights_of(row, peak)))
    if math.isnan(normalizer):
        raise ModelFailedError("The model's logits are not finite, so they have no logprobs.")
    top = likeliest(row, alternatives).tolist() if alternatives else []
    return Logprobs(
        # JSON has no -inf, and a plug-in can force a token that the model ruled out.
        chosen=max(float(row[token]) - normalizer, LOWEST),
        top=tuple((other, float(row[other]) - normalizer) for other in top),
    )
