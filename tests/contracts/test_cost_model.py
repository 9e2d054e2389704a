import random

import pytest

from foredraft.contracts.cost_model import WIDTHS, BatchShape, CostModel, Upload, split_by_length


def true_seconds(rows, context=0):
    return 0.030 + 0.003 * max(0, rows - 4) + context * (5e-6 + rows * 4e-7)


def shape(rows, context=0):
    return BatchShape(rows, 1, context, rows * context)


POINTS = [(rows, true_seconds(rows)) for rows in WIDTHS]


def test_it_interpolates_between_points_and_goes_on_in_a_line_past_them():
    model = CostModel([(1, 0.010), (4, 0.016), (8, 0.036)])
    assert model.seconds(shape(2)) == pytest.approx(0.012)
    assert model.seconds(shape(200)) == pytest.approx(0.036 + 192 * 0.005, rel=0.01)


def test_a_fit_follows_noisy_timings():
    pick = random.Random(0)
    timings = [(rows, seconds * pick.gauss(1, 0.03)) for rows, seconds in POINTS * 3]
    for experts_used in (0, 1 / 32):
        model = CostModel.fit(timings, experts_used=experts_used)
        for rows in (1, 4, 16, 64):
            assert model.seconds(shape(rows)) == pytest.approx(true_seconds(rows), rel=0.12)


def test_a_busy_machine_rescales_the_curve_without_bending_it():
    model = CostModel(POINTS)
    for _ in range(100):
        model.observe(shape(1), 1.6 * true_seconds(1))
    for rows in (1, 16):
        assert model.seconds(shape(rows)) == pytest.approx(1.6 * true_seconds(rows), rel=0.06)


def test_one_stall_hardly_moves_it():
    model = CostModel(POINTS)
    for step in range(30):
        model.observe(shape(4), 3.0 if step == 29 else true_seconds(4))
    assert model.seconds(shape(4)) / model.seconds(shape(1)) == pytest.approx(1, rel=0.03)


def test_live_passes_mend_a_bad_timing_and_the_guess_at_attention():
    wrong = [(rows, seconds * (1.4 if rows == 8 else 1)) for rows, seconds in POINTS]
    model, pick = CostModel(wrong, cell_seconds=2e-6, row_cell_seconds=1e-6), random.Random(0)
    for _ in range(1000):
        own = pick.choice([1, 2, 4, 8, 16]), pick.randrange(4000)
        model.observe(shape(*own), true_seconds(*own) * pick.gauss(1, 0.05))
    for own in ((1, 0), (8, 0), (1, 4000), (16, 4000)):
        assert model.seconds(shape(*own)) == pytest.approx(true_seconds(*own), rel=0.1)


def test_a_width_that_was_mistimed_is_tried_again_and_corrected():
    model = CostModel([(rows, true_seconds(1) * rows**1.2) for rows in WIDTHS])
    for _ in range(300):
        rows = max(WIDTHS, key=lambda n: (1 - 0.95**n) / model.seconds(shape(n), optimistic=True))
        model.observe(shape(rows), true_seconds(rows))
    assert rows >= 6
    assert model.seconds(shape(rows)) == pytest.approx(true_seconds(rows), rel=0.05)


def test_rows_of_other_sequences_do_not_make_a_drafts_rows_look_dear():
    """As on a mixture of experts, where the rows of one text share most of their experts."""
    model = CostModel.fit([(1, 0.020), (8, 0.076)] * 3, experts_used=1 / 32)
    for step in range(2000):
        rows, sequences = [(1, 1), (3, 1), (3, 3), (3, 3), (4, 4), (4, 4), (4, 1)][step % 7]
        model.observe(BatchShape(rows, sequences), 0.016 + 0.004 * rows + 0.005 * (sequences - 1))
    assert model.seconds(BatchShape(4)) == pytest.approx(0.032, rel=0.05)
    assert model.seconds(BatchShape(4, 4)) == pytest.approx(0.047, rel=0.05)


def test_prefill_learns_what_an_upload_of_experts_costs_whatever_the_rows():
    def uploading(rows):
        return 0.02 + 0.004 * rows if rows < 32 else 0.9 + 0.0005 * rows

    model = CostModel.fit([(rows, uploading(rows)) for rows in WIDTHS * 3])
    for rows in (512, 100, 2048, 300) * 10:
        model.observe(BatchShape(rows, prompt_rows=rows), uploading(rows))
    for rows in (8, 128, 1024):
        assert model.prefill_seconds(rows) == pytest.approx(uploading(rows), rel=0.15)
    assert model.prefill_fixed_seconds == pytest.approx(0.9, rel=0.15)
    assert model.rows_within(0.3) == 31


def test_a_recurrent_model_runs_one_pass_for_each_length():
    assert split_by_length([1, 4, 4, 2]) == (4, 3, 4)
    model = CostModel(POINTS)
    split = model.seconds(BatchShape(11, 4, passes=(4, 3, 4)))
    assert split == pytest.approx(3 * true_seconds(4))


def uploading_model():
    model = CostModel(POINTS, experts_used=1 / 32, ubatch_rows=4096)
    model.expect(Upload(400, 1.2, 0.0003))
    return model


def test_only_the_micro_batches_that_are_wide_enough_pay_for_an_upload():
    model, plain = uploading_model(), CostModel(POINTS, experts_used=1 / 32, ubatch_rows=4096)
    assert model.prefill_seconds(399) == plain.prefill_seconds(399)
    whole = 1.2 + 4096 * 0.0003
    assert model.prefill_seconds(2 * 4096 + 100) == pytest.approx(
        2 * whole + plain.prefill_seconds(100), rel=0.001
    )
    assert model.rows_within(2 * model.prefill_fixed_seconds) == pytest.approx(4000, abs=2)


def test_passes_that_upload_correct_the_uploads_terms_and_not_the_cpus():
    model = uploading_model()
    for rows in (500, 4096, 1500, 1) * 10:
        seconds = true_seconds(1) if rows == 1 else 0.6 + rows * 0.0004
        model.observe(BatchShape(rows, prompt_rows=rows - 1), seconds)
    assert model.prefill_fixed_seconds == pytest.approx(0.6, rel=0.1)
    assert model.row_seconds() == pytest.approx(0.0004, rel=0.1)
    assert model.seconds(shape(16)) == pytest.approx(true_seconds(16), rel=0.1)


def test_an_uploads_cost_does_not_depend_on_the_slope_of_the_narrow_passes():
    def seconds(at_64_rows):
        timings = [(1, 0.03), (4, 0.05), (16, 0.12), (32, 0.2), (64, at_64_rows)]
        model = CostModel.fit(timings, experts_used=1 / 32, row_cell_share=1e-5, ubatch_rows=4096)
        model.expect(Upload(0, 1.2, 0.0003))
        return model.prefill_seconds(4096, 8192)

    assert seconds(0.1) == pytest.approx(seconds(0.4))
