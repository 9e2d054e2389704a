import random

import pytest

from foredraft.speculation.cost_curve import KNOTS, CostCurve


def true_seconds(rows, context=0):
    return 0.030 + 0.003 * max(0, rows - 4) + context * (5e-6 + rows * 4e-7)


POINTS = [(rows, true_seconds(rows)) for rows in KNOTS]


def test_it_interpolates_between_points_and_goes_on_in_a_line_past_them():
    curve = CostCurve([(1, 0.010), (4, 0.016), (8, 0.036)])
    assert curve.seconds(2) == pytest.approx(0.012)
    assert curve.seconds(200) == pytest.approx(0.036 + 192 * 0.005)


def test_a_busy_machine_rescales_the_curve_without_bending_it():
    curve = CostCurve(POINTS)
    for _ in range(100):
        curve.observe(1, 0, 0, 1.6 * true_seconds(1))
    for rows in (1, 16):
        assert curve.seconds(rows) == pytest.approx(1.6 * true_seconds(rows), rel=0.06)


def test_one_stall_hardly_moves_it():
    curve = CostCurve(POINTS)
    for step in range(30):
        curve.observe(4, 0, 0, 3.0 if step == 29 else true_seconds(4))
    assert curve.seconds(4) / curve.seconds(1) == pytest.approx(1, rel=0.03)


def test_live_steps_mend_a_bad_measurement_and_the_draft_at_attention():
    wrong = [(rows, seconds * (1.4 if rows == 8 else 1)) for rows, seconds in POINTS]
    curve, pick = CostCurve(wrong, 2e-6, 1e-6), random.Random(0)
    for _ in range(1000):
        rows, context = pick.choice([1, 2, 4, 8, 16]), pick.randrange(4000)
        curve.observe(
            rows, context, rows * context, true_seconds(rows, context) * pick.gauss(1, 0.05)
        )
    for rows, context in ((1, 0), (8, 0), (1, 4000), (16, 4000)):
        expected = true_seconds(rows, context)
        assert curve.seconds(rows, context, rows * context) == pytest.approx(expected, rel=0.1)


def test_a_width_that_was_mistimed_is_tried_again_and_corrected():
    curve = CostCurve([(rows, true_seconds(1) * rows**1.2) for rows in KNOTS])

    def hoped_rate(rows):
        return (1 - 0.95**rows) / (curve.seconds(rows) * curve.exploration_bonus(rows))

    for _ in range(300):
        rows = max(KNOTS[:-2], key=hoped_rate)
        curve.observe(rows, 0, 0, true_seconds(rows))
    assert rows >= 6
    assert curve.seconds(rows) == pytest.approx(true_seconds(rows), rel=0.05)


@pytest.mark.parametrize(("widths", "factor"), [((1, 3, 5), 1), ((1, 3, 4, 5), 1.2)])
def test_a_bump_stays_only_while_passes_bear_it_out(widths, factor):
    bumpy = {rows: seconds * (1.2 if rows == 4 else 1) for rows, seconds in POINTS}
    curve = CostCurve(list(bumpy.items()))
    for rows in widths * 40:
        curve.observe(rows, 0, 0, bumpy[rows])
    assert curve.seconds(4) == pytest.approx(factor * true_seconds(4), rel=0.08)


def test_rows_of_other_sequences_do_not_make_a_drafts_rows_look_dear():
    """As on a mixture of experts, where the rows of one text share most of their experts."""
    curve = CostCurve([(1, 0.020), (8, 0.076)], apart_seconds=0.002)
    for step in range(2000):
        rows, sequences = [(1, 1), (3, 1), (3, 3), (3, 3), (4, 4), (4, 4), (4, 1)][step % 7]
        seconds = 0.016 + 0.004 * rows + 0.005 * (sequences - 1)
        curve.observe(rows, 0, 0, seconds, sequences=sequences)
    assert curve.seconds(4) == pytest.approx(0.032, rel=0.05)
    assert curve.seconds(4, sequences=4) == pytest.approx(0.047, rel=0.05)
