"""A loaded model's first cost curve."""

import random
import time

from foredraft.contracts.runner import Runner, Span
from foredraft.engine.placement import Placement
from foredraft.llama.model import LlamaModel
from foredraft.speculation.cost_curve import KNOTS, CostCurve

_FIRST_WIDTHS = (1, 2, 4, 8, 16, 32)
_ROUNDS = (_FIRST_WIDTHS, _FIRST_WIDTHS, KNOTS, KNOTS[:-2], KNOTS[:8])
_BUDGET_SECONDS = 2.5


def measure_curve(runner: Runner, model: LlamaModel, placement: Placement) -> CostCurve:
    points = _measure_points(runner, model.vocabulary.size)
    curve = CostCurve(points)
    # Filling a context would take too long, so attention starts from a guess that live steps
    # correct: a cell costs what as many bytes of weights do, to read and to multiply.
    weights = placement.cell_bytes / model.weight_bytes
    return CostCurve(points, curve.seconds(1) * weights, curve.row_seconds() * weights)


def _measure_points(runner: Runner, vocabulary_size: int) -> list[tuple[int, float]]:
    """Times passes in an empty slot, interleaved, and keeps the best of each width."""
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
    best: dict[int, float] = {}
    for round_number, widths in enumerate(_ROUNDS):
        for rows in (rows for rows in widths if rows <= runner.limits.output_rows):
            if time.perf_counter() > deadline and (round_number > 1 or rows > 8):
                break
            best[rows] = min(timed(rows), best.get(rows, float("inf")))
    # A width that cost far more than a wider one was disturbed every time.
    return [
        (rows, min(seconds, *(1.1 * best[wider] for wider in best if wider >= rows)))
        for rows, seconds in best.items()
    ]
