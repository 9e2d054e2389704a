"""Mirostat 1 and 2 (Basu et al., 2021): truncation that steers surprise towards a target."""

import math

import numpy as np

from foredraft.contracts.recipe import SamplingConfig
from foredraft.sampling.rows import (
    LOWEST,
    Row,
    float32_floor,
    kth_largest,
    likeliest,
    total_of,
    weights_of,
)

# How many of the likeliest tokens the Zipf exponent is fitted to.
_ZIPF_SAMPLE = 100


class Mirostat:
    """It takes the place of top_k, top_p and min_p. Surprise is in bits."""

    def __init__(self, config: SamplingConfig, temperature: float) -> None:
        self._version = config.mirostat
        self._target = config.mirostat_tau
        self._rate = config.mirostat_eta
        self._temperature = temperature
        self._most_surprise = 2 * config.mirostat_tau
        # The candidates' weights, from `floor` until `commit`.
        self._weights: Row | None = None

    def floor(self, logits: Row, peak: float) -> float:
        """The lowest logit that may be sampled from this row."""
        weights = weights_of(logits, peak, self._temperature)
        if self._version == 1:
            floor = self._zipf_floor(logits)
        else:
            nats = math.log(total_of(weights)) - self._most_surprise * math.log(2)
            floor = float32_floor(min(peak, peak + self._temperature * nats))
        weights *= logits >= floor
        self._weights = weights
        return floor

    def commit(self, token: int) -> None:
        if self._weights is not None:
            surprise = float(np.log2(total_of(self._weights) / self._weights[token]))
            self._most_surprise -= self._rate * (surprise - self._target)
            self._weights = None

    def _zipf_floor(self, logits: Row) -> float:
        head = logits[likeliest(logits, _ZIPF_SAMPLE)].astype(np.float64) / self._temperature
        rank_steps = np.diff(np.log(np.arange(1, len(head) + 1)))
        exponent = (rank_steps * -np.diff(head)).sum() / (rank_steps**2).sum()
        excess = exponent - 1
        scale = excess / (1 - len(logits) ** -excess) if excess else 1 / math.log(len(logits))
        k = np.exp((np.log(scale) + self._most_surprise * math.log(2)) / exponent)
        return kth_largest(logits, max(1, int(k))) if k < len(logits) else LOWEST
