"""The statistics that the results use."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Student's t for a 95% interval, from 1 degree of freedom. 1.96 + 2.7 / n continues it within 1%.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p99_ms: float


def with_range(values: Sequence[float]) -> Estimate | None:
    """The geometric mean, the least and the greatest."""
    return Estimate(statistics.geometric_mean(values), min(values), max(values)) if values else None


def with_interval(ratios: Sequence[float]) -> Estimate | None:
    """The geometric mean and its 95% confidence interval."""
    if len(ratios) < 2:
        return Estimate(ratios[0]) if ratios else None
    logs = [math.log(ratio) for ratio in ratios]
    freedom = len(logs) - 1
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.7 / freedom
    centre, margin = statistics.fmean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))
    return Estimate(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def latency(seconds: Sequence[float]) -> Latency | None:
    if not seconds:
        return None
    median, tail = np.percentile(seconds, [50, 99])
    return Latency(1000 * float(median), 1000 * float(tail))


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
