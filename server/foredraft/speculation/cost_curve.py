"""What a pass costs, by rows and by occupied KV cells."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# The cost is not a line: kernels work in tiles, and the first few rows hide behind the weights.
KNOTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64)

# Standard deviations relative to the value, of what is unknown at first and of each step's drift:
# in all terms together, in neighbouring knots together, in one knot, and in one of the other terms.
_INITIAL_STD = (0.5, 0.2, 0.04, 0.6)
_DRIFT = (0.02, 0.005, 0.001, 0.003)
_LEAST_NOISE, _MOST_DISCOUNT = 0.02, 0.5
# Knots this many doublings apart are still neighbours.
_NEIGHBOURHOOD = 1.2
# A knot that is this much above the line between its neighbours loses this share of that each step.
_BUMP, _EROSION = 1.02, 0.04
_TO_NEXT = np.diff(KNOTS)[1:-1] / (np.array(KNOTS[3:]) - KNOTS[1:-2])


class CostCurve:
    """seconds = knots(rows) + cells * read + row_cells * attend, tracked by a Kalman filter.

    Each sequence after the first adds `apart_seconds`. In a mixture of experts a row costs the
    experts that no other row has called for, and the rows of one text have more of them in common.
    So the knots stay the cost of a draft's rows, however many requests have been running.

    A pass whose width differs from the last one's takes `reshape_seconds` more, since llama.cpp
    builds its graph again.

    `cells` is the sum of the entries' context lengths, and `row_cells` the sum of rows times
    context length. The filter lets all terms drift together, so that a busy machine rescales the
    curve instead of bending it at whichever row count happened to run.
    """

    def __init__(
        self,
        points: Sequence[tuple[int, float]],
        read_seconds: float = 0.0,
        attend_seconds: float = 0.0,
        reshape_seconds: float = 0.0,
        apart_seconds: float = 0.0,
    ) -> None:
        rows, seconds = np.array(sorted(points), np.float64).T
        knots = _extrapolate(np.array(KNOTS, np.float64), rows, seconds)
        self._terms = np.array(
            [*knots, read_seconds, attend_seconds, reshape_seconds, apart_seconds]
        )
        self._covariance = np.outer(self._terms, self._terms) * _relative_covariance(*_INITIAL_STD)
        self._drift = _relative_covariance(*_DRIFT)
        self._noise = 0.05**2
        # Row r holds the weights of the knots for r rows.
        self._weights = _knot_weights(KNOTS[-1])
        self._refresh()

    def _refresh(self) -> None:
        self._by_rows: list[float] = (self._weights @ self._terms[: len(KNOTS)]).tolist()
        others: list[float] = self._terms[len(KNOTS) :].tolist()
        self._read, self._attend, self.reshape_seconds, self._apart = others
        std = np.sqrt(self._covariance.diagonal()[: len(KNOTS)]) / self._terms[: len(KNOTS)]
        discounts = np.minimum(std - std.min(), _MOST_DISCOUNT)
        self._bonus: list[float] = (1 - self._weights @ discounts).tolist()
        half = KNOTS[-1] // 2
        self._slope = max(0.0, self._by_rows[-1] - self._by_rows[half]) / (KNOTS[-1] - half)

    def seconds(self, rows: int, cells: int = 0, row_cells: float = 0, sequences: int = 1) -> float:
        beyond = rows - KNOTS[-1]
        base = self._by_rows[rows] if beyond <= 0 else self._by_rows[-1] + beyond * self._slope
        return base + cells * self._read + row_cells * self._attend + (sequences - 1) * self._apart

    def exploration_bonus(self, rows: int) -> float:
        """A factor on the cost for planning, lower for a width that has not been timed for long.

        Without it a width that once looked dear would never be tried, and so never corrected.
        """
        return self._bonus[min(rows, KNOTS[-1])]

    def row_seconds(self, context: float = 0) -> float:
        """One more row in a pass that is already wide."""
        return self._slope + context * self._attend

    def observe(
        self,
        rows: int,
        cells: int,
        row_cells: int,
        seconds: float,
        reshaped: bool = False,
        sequences: int = 1,
    ) -> None:
        if rows > KNOTS[-1]:
            return
        features = np.append(self._weights[rows], (cells, row_cells, reshaped, sequences - 1))
        expected = float(features @ self._terms)
        # A stall says nothing of the curve: clip it, and trust the next steps less.
        error = min(max(seconds / expected - 1, -0.5), 1.0)
        self._noise = max(_LEAST_NOISE**2, self._noise + 0.1 * (error**2 - self._noise))
        self._covariance += np.outer(self._terms, self._terms) * self._drift
        spread = self._covariance @ features
        gain = spread / (features @ spread + self._noise * expected**2)
        self._terms = np.maximum(self._terms + gain * (error * expected), self._terms / 2)
        self._covariance -= np.outer(gain, spread)
        self._erode_bumps()
        self._refresh()

    def _erode_bumps(self) -> None:
        """One slow timing would keep the planner off a width for good, as the widths beside it
        will do. A bump that is real comes back once it is tried. A second row's often is."""
        knots = self._terms[1 : len(KNOTS)]
        line = knots[:-2] + _TO_NEXT * (knots[2:] - knots[:-2])
        excess = np.maximum(knots[1:-1] - _BUMP * line, 0)
        knots[1:-1] -= _EROSION * excess
        inner = np.arange(2, len(KNOTS) - 1)
        self._covariance[inner, inner] += _EROSION * excess**2

    def points(self, context: int = 0) -> tuple[tuple[int, float], ...]:
        return tuple((rows, self.seconds(rows, context, rows * context)) for rows in KNOTS)


def _extrapolate(
    at: NDArray[np.float64], rows: NDArray[np.float64], seconds: NDArray[np.float64]
) -> NDArray[np.float64]:
    middle = rows[-1] / 2
    slope = max(0.0, seconds[-1] - np.interp(middle, rows, seconds)) / middle
    return np.asarray(np.interp(at, rows, seconds) + np.maximum(at - rows[-1], 0) * slope)


def _knot_weights(most_rows: int) -> NDArray[np.float64]:
    rows = np.arange(most_rows + 1)
    weights = np.stack([np.interp(rows, KNOTS, unit) for unit in np.eye(len(KNOTS))], axis=1)
    weights[0] = 0
    return weights


def _relative_covariance(
    common: float, smooth: float, knot: float, other: float
) -> NDArray[np.float64]:
    octaves = np.log2(KNOTS)
    closeness = np.exp(-0.5 * ((octaves[:, None] - octaves) / _NEIGHBOURHOOD) ** 2)
    covariance = np.diag([knot**2] * len(KNOTS) + [other**2] * 4) + common**2
    covariance[: len(KNOTS), : len(KNOTS)] += smooth**2 * closeness
    return covariance
