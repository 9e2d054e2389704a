import numpy as np
import pytest

from foredraft.contracts.recipe import WatermarkConfig
from foredraft.sampling.watermark import score
from tests.sampling.fakes import random_rows, sample_all, sampler

CONFIG = WatermarkConfig(keys=range(10))
ROWS = random_rows(120, spread=3.0)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"temperature": 0}], ids=str)
def test_the_score_tells_marked_text_from_unmarked(settings):
    marked = sample_all(sampler(watermark=CONFIG, **settings), ROWS)
    assert score(marked, CONFIG).p_value < 1e-9
    assert score(sample_all(sampler(**settings), ROWS), CONFIG).p_value > 0.01
    assert score(marked, WatermarkConfig(keys=range(10, 20))).p_value > 0.01


def test_an_edited_excerpt_still_scores():
    excerpt = sample_all(sampler(watermark=CONFIG), ROWS)[20:]
    excerpt[::25] = [0] * 4
    assert score(excerpt, CONFIG).p_value < 1e-4


@pytest.mark.parametrize("keys", [range(10), [7] * 10], ids=["distinct keys", "one key repeated"])
def test_unmarked_scores_are_standard_normal(keys):
    texts = np.random.default_rng(0).integers(0, 50, (200, 30)).tolist()
    scores = [score(text, WatermarkConfig(keys=keys)).z_score for text in texts]
    assert np.mean(scores) == pytest.approx(0, abs=0.25)
    assert np.std(scores) == pytest.approx(1, abs=0.2)


def test_a_repeated_passage_counts_once():
    assert score(list(range(10)) * 50, CONFIG).scored_tokens == 10
