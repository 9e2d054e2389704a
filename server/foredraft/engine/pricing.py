"""A loaded model's first cost curve."""

import random
import statistics
import time
from collections import defaultdict

from foredraft.contracts.runner import Runner, Span
from foredraft.engine.placement import Placement
from foredraft.llama.model import LlamaModel
from foredraft.speculation.cost_curve import KNOTS, CostCurve

# Every estimate is relative to one row, so that is timed most often.
_ROUNDS = (
    (1, 2, 4, 8, 1, 16, 32),
    (1, 2, 3, 4, 6, 8, 1, 12, 16),
    (1, *KNOTS[1:9], 1, 16, 24, 32),
    (*KNOTS[:8], 1, 48, 64),
    KNOTS[:10],
)
_BUDGET_SECONDS = 3.0


def measure_curve(runner: Runner, model: LlamaModel, placement: Placement) -> CostCurve:
    timings = _time_passes(runner, model.vocabulary.size)
    best = {rows: min(seconds) for rows, seconds in timings.items()}
    # A width that cost far more than a wider one was disturbed every time.
    points = [
        (rows, min(seconds, *(1.1 * best[wider] for wider in best if wider >= rows)))
        for rows, seconds in best.items()
    ]
    spread = statistics.fmean(statistics.fmean(timings[rows]) / best[rows] - 1 for rows in best)
    curve = CostCurve(points)
    # Filling a context would take too long, so attention starts from a guess that live steps
    # correct: a cell costs what as many bytes of weights do, to read and to multiply.
    weights = placement.cell_bytes / model.weight_bytes
    return CostCurve(points, curve.seconds(1) * weights, curve.row_seconds() * weights, spread)


def _time_passes(runner: Runner, vocabulary_size: int) -> dict[int, list[float]]:
    """Passes of each width in an empty slot, interleaved."""
    # Varied tokens, since a mixture of experts pays for each expert that a pass touches.
    pick = random.Random(0).randrange

    def timed(rows: int) -> float:
        tokens = [pick(vocabulary_size) for _ in range(rows)]
        started = time.perf_counter()
        runner.decode([Span(0, 0, tokens[:1], outputs=True, guesses=tokens[1:])])
        seconds = time.perf_counter() - started
        runner.truncate(0, 0)
        return seconds

    timed(1)
    deadline = time.perf_counter() + _BUDGET_SECONDS
    timings: dict[int, list[float]] = defaultdict(list)
    for round_number, widths in enumerate(_ROUNDS):
        for rows in (rows for rows in widths if rows <= runner.limits.output_rows):
            # However slow the model, the narrow passes are timed twice.
            if time.perf_counter() > deadline and (round_number > 1 or rows > 8):
                break
            timings[rows].append(timed(rows))
    return timings
