"""What a pass of a model costs, fitted to the passes that it has run.

    seconds = width(rows) + experts * distinct + sequences + context + reshape + states + branches

`width` holds the fixed part and the rows. Up to 64 rows it is a table, since kernels work in tiles,
the first rows hide behind the weights, and from 32 rows on a GPU may upload the CPU's weights.
Wider passes are prefill: a fixed part for each micro-batch, a cost for each row, and one for its
logits. Micro-batches for which a GPU uploads the experts have terms of their own.

A Kalman filter tracks the terms. It lets them all drift together, so that a busy machine rescales
the curve instead of bending it at whichever width happened to run.
"""

import statistics
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.runner import BatchEntry

WIDTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 31, 32, 48, 64)
_UPLOADS_FROM, _WIDEST = 32, WIDTHS[-1]
# Row r holds the weight of each of WIDTHS in a pass of r rows.
_INTERPOLATION = np.stack(
    [np.interp(range(_WIDEST + 1), WIDTHS, unit, left=0) for unit in np.eye(len(WIDTHS))], axis=1
)
# Relative standard deviations, at first and of each step's drift: of all terms together, of
# neighbouring widths together, of one width, and of one of the other terms.
_INITIAL_STD, _DRIFT = (0.5, 0.2, 0.04, 0.6), (0.02, 0.005, 0.002, 0.003)
# A further token of the same text calls for this share of the new experts that another text would.
_SAME_TEXT = 0.6
# The first estimate of the share of a row's time that goes to its logits.
_LOGITS = 0.1
# An upload's terms come last: its fixed part, a row, and a row's attention to a cell.
_UPLOAD = slice(-3, None)
_NEVER = 1 << 30


class BatchShape(NamedTuple):
    rows: int
    sequences: int = 1
    # The sums, over the sequences, of the context's length and of rows times that.
    cells: int = 0
    row_cells: float = 0
    # The rows that have no logits, as in a prompt.
    prompt_rows: int = 0
    # Where the batch runs as several passes, the rows of each.
    passes: tuple[int, ...] = ()
    # How often llama.cpp builds its graph again, which it does whenever the width changes.
    reshapes: float = 0
    # Recurrent states that are saved or restored, and a tree's branches beyond the first.
    states: float = 0
    branches: int = 0

    @classmethod
    def of(cls, entries: Sequence[BatchEntry], *, recurrent: bool = False) -> "BatchShape":
        rows = outputs = cells = row_cells = 0
        for entry in entries:
            rows += entry.rows
            outputs += entry.output_rows
            cells += entry.start
            row_cells += entry.rows * (entry.start + entry.rows // 2)
        passes = split_by_length([entry.rows for entry in entries]) if recurrent else ()
        return cls(rows, len(entries), cells, row_cells, rows - outputs, passes)


class Upload(NamedTuple):
    """A GPU computes the CPU's experts in a micro-batch of `least_rows` or more."""

    least_rows: int
    # Sending all of them, and then each row.
    seconds: float
    row_seconds: float


def distinct_share(experts_used: float, rows: float, sequences: float = 1) -> float:
    """The expected share of the experts that one micro-batch reads."""
    return float(1 - (1 - experts_used) ** (rows - max(0, rows - sequences) * (1 - _SAME_TEXT)))


def split_by_length(lengths: Sequence[int]) -> tuple[int, ...]:
    """The rows of each pass of a recurrent model, which runs one for each distinct length."""
    steps = pairwise(sorted({0, *lengths}))
    return tuple((end - start) * sum(own >= end for own in lengths) for start, end in steps)


class RunningMean:
    """A weighted mean over about the last `memory` steps."""

    __slots__ = ("_kept", "_total", "_weight")

    def __init__(self, memory: float = 20) -> None:
        self._kept, self._total, self._weight = 1 - 1 / memory, 0.0, 0.0

    def mean(self, prior: float = 0.0, prior_weight: float = 1e-9) -> float:
        """It returns to the prior as its evidence fades."""
        return (self._total + prior * prior_weight) / (self._weight + prior_weight)

    def fade(self, steps: int = 1) -> None:
        kept = self._kept**steps
        self._total *= kept
        self._weight *= kept

    def add(self, total: float, weight: float = 1.0) -> None:
        self._total += total
        self._weight += weight

    def observe(self, value: float) -> None:
        self.fade()
        self.add(value)

    def observe_seconds(self, seconds: float) -> None:
        """A stall counts as at most four times the mean."""
        self.observe(min(seconds, 4 * self.mean() or seconds))


class CostModel:
    def __init__(
        self,
        points: Iterable[tuple[int, float]],
        *,
        experts_used: float = 0.0,
        expert_seconds: float = 0.0,
        sequence_seconds: float = 0.0,
        cell_seconds: float = 0.0,
        row_cell_seconds: float = 0.0,
        reshape_seconds: float = 0.0,
        ubatch_rows: int | None = None,
        row_cell_share: float = 0.0,
    ) -> None:
        """`points` are the rows and seconds of one sequence's passes in an empty context. A token
        uses the share `experts_used` of the experts, and reading all takes `expert_seconds`."""
        self._experts_used, self._ubatch_rows = experts_used, ubatch_rows or _NEVER
        self._row_cell_share = row_cell_share
        rows, seconds = np.array(sorted(points), np.float64).T
        seconds -= [expert_seconds * self._distinct_experts(int(own), 1) for own in rows]
        seconds = seconds.clip(seconds[0] / 2)
        middle = _UPLOADS_FROM if rows[-1] > _UPLOADS_FROM else rows[-1] / 2
        rise = max(seconds[-1] - np.interp(middle, rows, seconds), seconds[0] / 1000)
        slope = rise / (rows[-1] - middle)
        widths = np.interp(WIDTHS, rows, seconds) + np.maximum(WIDTHS - rows[-1], 0) * slope
        # A term that starts at zero could never be corrected.
        fixed = max(widths[-1] - _WIDEST * slope, widths[0] / 100)
        prefill = fixed, slope * (1 - _LOGITS), slope * _LOGITS, row_cell_seconds
        others = expert_seconds, sequence_seconds, cell_seconds, row_cell_seconds, reshape_seconds
        self._terms = np.array([*widths, *prefill, *others, 0, 0, 0])
        # The narrowest micro-batch that an upload's terms stand for.
        self._uploads_from = _NEVER
        self._covariance = np.outer(self._terms, self._terms) * self._relative(*_INITIAL_STD)
        self._drift = self._relative(*_DRIFT)
        self._noise = 0.05**2
        # Timed beside the pass: the rest of a step, sampling a token, saving a state, and a branch.
        self.step, self.token, self.state, self.branch = (RunningMean() for _ in range(4))
        self._refresh()

    @classmethod
    def fit(
        cls,
        timings: Sequence[tuple[int, float]],
        *,
        experts_used: float = 0.0,
        cell_share: float = 0.0,
        row_cell_share: float = 0.0,
        reshape_seconds: float = 0.0,
        reshaped: bool = True,
        ubatch_rows: int | None = None,
    ) -> "CostModel":
        """From one sequence's passes in an empty context, in the order in which they ran.

        The shares are first estimates: of a cell in a pass of one row, and of a row's attention to
        a cell in that row. Without `reshaped`, no timing includes a change of width.
        """
        medians = {n: statistics.median(s for rows, s in timings if rows == n) for n, _ in timings}
        one = medians[1]
        slopes = [(s - one) / (rows - 1) for rows, s in timings if 1 < rows < _UPLOADS_FROM]
        slope = max(0.0, statistics.median(slopes)) if slopes else 0.0
        # Until requests run together, half of a second row's time is put down to its experts.
        each = min(slope / _SAME_TEXT, one) / 2 if experts_used else 0.0
        terms = {
            "experts_used": experts_used,
            "expert_seconds": each / (experts_used or 1),
            "sequence_seconds": slope / 20,
            "cell_seconds": one * cell_share,
            "row_cell_seconds": slope * row_cell_share,
            "reshape_seconds": min(reshape_seconds, one / 2),
        }
        points = [(rows, one + (rows - 1) * slope) for rows in WIDTHS if rows < _UPLOADS_FROM]
        points += [(rows, seconds) for rows, seconds in medians.items() if rows >= _UPLOADS_FROM]
        line = cls(points, ubatch_rows=ubatch_rows, **terms)
        for (before, _), (rows, seconds) in pairwise(timings):
            line.observe(BatchShape(rows, reshapes=reshaped and rows != before), seconds)
        # Wider passes, and so prefill, start from the widest that were timed.
        widest = max(2, *medians)
        points = [(rows, seconds) for rows, seconds in line.points() if rows <= widest]
        terms["reshape_seconds"] = line.reshape_seconds
        return cls(points, ubatch_rows=ubatch_rows, row_cell_share=row_cell_share, **terms)

    def expect(self, upload: Upload) -> None:
        if upload.least_rows > self._ubatch_rows:
            return
        self._uploads_from = max(upload.least_rows, _WIDEST + 1)
        row_cell = upload.row_seconds * self._row_cell_share
        terms = self._terms[_UPLOAD] = upload.seconds, upload.row_seconds, row_cell
        self._covariance[_UPLOAD, _UPLOAD] = np.diag(np.square(terms) * _INITIAL_STD[-1] ** 2)
        self._refresh()

    def uploads(self, rows: int) -> bool:
        """Whether a pass of this many rows pays for an upload of experts."""
        return self._uploads_from <= min(rows, self._ubatch_rows)

    def seconds(self, shape: BatchShape, *, optimistic: bool = False) -> float:
        """`optimistic` takes a standard error off a width that has not been timed for long.
        Otherwise one that once looked dear would never be planned, and so never corrected."""
        seconds = 0.0
        if shape.rows >= self._uploads_from:
            shape, uploaded = self._take_uploads(shape)
            seconds = float(self._terms[_UPLOAD] @ uploaded)
        rows, sequences, cells, row_cells, prompt_rows, passes, reshapes, states, branches = shape
        table = self._lower_bounds if optimistic else self._by_rows
        seconds += (
            (sequences - 1) * self._sequence
            + cells * self._cell
            + row_cells * (self._row_cell if rows <= _WIDEST else self._prefill_row_cell)
            + reshapes * self.reshape_seconds
        )
        if states or branches:
            seconds += states * self.state.mean() + branches * self.branch.mean()
        for own in passes or (rows,):
            if own <= _WIDEST:
                seconds += table[own]
            else:
                seconds += self._ubatches(own) * self._prefill_fixed
                seconds += own * (self._prefill_row + self._logits * (1 - prompt_rows / rows))
            if self._experts:
                seconds += self._experts * self._distinct_experts(own, sequences)
        return seconds

    def row_seconds(self, context: float = 0) -> float:
        """One more token of a prompt, in a pass that is already wide."""
        return self._widest_row + context * self._widest_row_cell

    def prefill_seconds(self, rows: int, context: int = 0) -> float:
        """Computing this many tokens of a prompt, after `context` others."""
        return self.seconds(BatchShape(rows, 1, context, rows * (context + rows // 2), rows))

    def rows_within(self, seconds: float, context: int = 0) -> int:
        """The longest chunk of a prompt that takes no longer than this. It may be 0."""
        # The estimates of the CPU's way and of the GPU's need not meet where one takes over.
        first, cost = self._uploads_from, partial(self.prefill_seconds, context=context)
        start = first if self._upload and cost(first) < seconds else 1
        return start - 1 + bisect_left(range(start, 1 << 20), seconds, key=cost)

    @property
    def prefill_fixed_seconds(self) -> float:
        """What a wide micro-batch takes whatever its rows: reading or uploading the weights."""
        return self._upload or self._prefill_fixed + self._experts

    def points(self, context: int = 0) -> tuple[tuple[int, float], ...]:
        return tuple((n, self.seconds(BatchShape(n, 1, context, n * context))) for n in WIDTHS)

    def observe(self, shape: BatchShape, seconds: float) -> None:
        """`seconds` is the time of the pass alone."""
        shape, uploaded = self._take_uploads(shape)
        passes, is_wide = shape.passes or (shape.rows,), shape.rows > _WIDEST
        wide = [rows for rows in passes if rows > _WIDEST]
        others = (
            sum(map(self._ubatches, wide)),
            sum(wide),
            sum(wide) * (1 - shape.prompt_rows / (shape.rows or 1)),
            shape.row_cells * is_wide,
            sum(self._distinct_experts(rows, shape.sequences) for rows in passes),
            shape.sequences - 1,
            shape.cells,
            shape.row_cells * (not is_wide),
            shape.reshapes,
            *uploaded,
        )
        widths = _INTERPOLATION[[rows for rows in passes if rows <= _WIDEST]].sum(axis=0)
        features = np.append(widths, others)
        expected = float(features @ self._terms)
        # A stall says nothing of the curve: clip it, and trust the next steps less.
        error = min(max(seconds / expected - 1, -0.5), 1.0)
        self._noise = max(0.02**2, self._noise + 0.1 * (error**2 - self._noise))
        self._covariance += np.outer(self._terms, self._terms) * self._drift
        spread = self._covariance @ features
        gain = spread / (features @ spread + self._noise * expected**2)
        self._terms = np.maximum(self._terms + gain * (error * expected), self._terms / 2)
        self._covariance -= np.outer(gain, spread)
        self._refresh()

    def _refresh(self) -> None:
        """Plain floats, since a plan asks many times between two passes."""
        count = len(WIDTHS)
        others: list[float] = self._terms[count:].tolist()
        self._prefill_fixed, self._prefill_row, self._logits, self._prefill_row_cell = others[:4]
        self._experts, self._sequence, self._cell, self._row_cell = others[4:8]
        self.reshape_seconds, self._upload = others[8:10]
        self._widest_row, self._widest_row_cell = others[10:] if self._upload else others[1:4:2]
        widths = self._terms[:count]
        std = np.sqrt(self._covariance.diagonal()[:count].clip(0)) / widths
        lower = widths * (1 - np.minimum(std - std.min(), 0.5))
        self._by_rows: list[float] = (_INTERPOLATION @ widths).tolist()
        self._lower_bounds: list[float] = (_INTERPOLATION @ lower).tolist()

    def _take_uploads(self, shape: BatchShape) -> tuple[BatchShape, tuple[float, float, float]]:
        """What is left without the micro-batches that upload, and the amounts of their terms."""
        if not self.uploads(shape.rows):
            return shape, (0, 0, 0)
        left, sent = [], 0.0
        for own in shape.passes or (shape.rows,):
            last = own % self._ubatch_rows
            left.append(0 if self.uploads(last) else last)
            rows = own - left[-1]
            sent += self._distinct_experts(rows, shape.sequences) or self._ubatches(rows)
        taken = shape.rows - sum(left)
        row_cells = shape.row_cells * taken / shape.rows
        rest = shape._replace(
            rows=sum(left),
            passes=tuple(left),
            row_cells=shape.row_cells - row_cells,
            prompt_rows=max(0, shape.prompt_rows - taken),
        )
        return rest, (sent, taken, row_cells)

    def _ubatches(self, rows: int) -> int:
        return -(-rows // self._ubatch_rows)

    def _distinct_experts(self, rows: int, sequences: int) -> float:
        """The expected share of the experts that a pass reads, summed over its micro-batches."""
        count = self._ubatches(rows) or 1
        return count * distinct_share(self._experts_used, rows / count, sequences / count)

    def _relative(
        self, common: float, smooth: float, width: float, other: float
    ) -> NDArray[np.float64]:
        count, octaves = len(WIDTHS), np.log2(WIDTHS)
        # The widths on either side of an upload are no close neighbours.
        octaves[WIDTHS.index(_UPLOADS_FROM) :] += 1
        variances = [width**2] * count + [other**2] * (len(self._terms) - count)
        covariance = np.diag(variances) + common**2
        covariance[:count, :count] += smooth**2 * np.exp(-((octaves[:, None] - octaves) ** 2) / 3)
        return covariance
