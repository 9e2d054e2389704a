"""Mirostat 1 and 2 (Basu et al., 2021): truncation that steers surprise towards a target."""

import math

import numpy as np

from foredraft.contracts.recipe import SamplingConfig
from foredraft.sampling.rows import LOWEST, Row, float32_floor, kth_largest, likeliest, weights_of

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
        self._row: Row = np.empty(0, dtype=np.float32)

    def process(self, logits: Row) -> None:
        peak = float(logits.max())
        if not math.isfinite(peak):
            return
        floor = self._zipf_floor(logits) if self._version == 1 else self._floor(logits, peak)
        kept = np.flatnonzero(logits >= min(peak, floor))
        values = logits[kept]
        logits.fill(-np.inf)
        logits[kept] = values
        self._row = logits
        self._peak = peak
        self._total = float(weights_of(values, peak, self._temperature).sum())

    def commit(self, token: int) -> None:
        if not len(self._row):
            return
        nats = math.log(self._total) - (float(self._row[token]) - self._peak) / self._temperature
        self._most_surprise -= self._rate * (nats / math.log(2) - self._target)
        self._row = self._row[:0]

    def _floor(self, logits: Row, peak: float) -> float:
        total = float(weights_of(logits, peak, self._temperature).sum())
        nats = math.log(total) - self._most_surprise * math.log(2)
        return float32_floor(min(peak, peak + self._temperature * nats))

    def _zipf_floor(self, logits: Row) -> float:
        head = logits[likeliest(logits, _ZIPF_SAMPLE)].astype(np.float64) / self._temperature
        rank_steps = np.diff(np.log(np.arange(1, len(head) + 1)))
        exponent = (rank_steps * -np.diff(head)).sum() / (rank_steps**2).sum()
        excess = exponent - 1
        scale = excess / (1 - len(logits) ** -excess) if excess else 1 / math.log(len(logits))
        k = np.exp((np.log(scale) + self._most_surprise * math.log(2)) / exponent)
        return kth_largest(logits, max(1, int(k))) if k < len(logits) else LOWEST
