"""Learns how often each bucket of draft tokens is right."""

import math
from collections.abc import Hashable

# How many trials a drafter's prior is worth, and the model's record inside one request.
_PRIOR_WEIGHT, _SHARED_WEIGHT = 8.0, 16.0
# The model's rate rises above a prior as if that had been learned from this many misses. A few
# copied files would otherwise make every match look sure, and one long miss loses what dozens of
# plain steps cannot win back.
_PRIOR_MISSES = 8.0
# Old evidence fades once a bucket has had this many trials.
_MODEL_MEMORY, _REQUEST_MEMORY = 1000.0, 100.0


class AcceptanceRates:
    """One for the model, and one for each request that leans on it until it knows better."""

    def __init__(self, shared: "AcceptanceRates | None" = None) -> None:
        self._shared = shared
        self._weight = _SHARED_WEIGHT if shared else _PRIOR_WEIGHT
        self._memory = _REQUEST_MEMORY if shared else _MODEL_MEMORY
        # [hits, trials]
        self._counts: dict[Hashable, list[float]] = {}

    def chance(self, bucket: Hashable, prior: float) -> float:
        if self._shared:
            prior = self._shared.chance(bucket, prior)
        counts = self._counts.get(bucket)
        if counts is None:
            return prior
        (hits, trials), weight = counts, self._weight
        if not self._shared and hits > prior * trials:
            weight = _PRIOR_MISSES / (1 - prior)
        return (hits + prior * weight) / (trials + weight)

    def doubt(self, bucket: Hashable) -> float:
        """About the standard error of `chance`."""
        trials = self._counts.get(bucket, (0.0, 0.0))[1] + self._weight
        inherited = self._shared.doubt(bucket) * self._weight / trials if self._shared else 0.0
        return math.hypot(0.5 / math.sqrt(trials), inherited)

    def fade(self, bucket: Hashable, share: float) -> None:
        """Forgets that share of the evidence, the model's included."""
        if counts := self._counts.get(bucket):
            _forget(counts, share)
        if self._shared:
            self._shared.fade(bucket, share)

    def record(self, bucket: Hashable, hit: bool) -> None:
        counts = self._counts.get(bucket)
        if counts is None:
            counts = self._counts[bucket] = [0.0, 0.0]
        elif counts[1] >= self._memory:
            _forget(counts, 0.1)
        counts[0] += hit
        counts[1] += 1
        if self._shared:
            self._shared.record(bucket, hit)


def _forget(counts: list[float], share: float) -> None:
    counts[:] = (count * (1 - share) for count in counts)
