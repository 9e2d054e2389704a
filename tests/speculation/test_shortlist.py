from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.contracts.runner import BatchEntry
from foredraft.llama.kernels import PANEL, scoring_only
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafters.models import shortlist
from tests.support.tiny_engines import load_tiny
from tests.support.tiny_models import tiny_prompt, write_tiny_model
from tests.support.tiny_vocabulary import SIZE


@pytest.mark.parametrize("threads", [1, 3])
def test_only_listed_tokens_are_scored_and_their_logits_are_the_same(tmp_path, threads):
    runner = load_tiny(write_tiny_model(tmp_path, "llama"), threads=threads).kv_cache.runner

    def logits():
        runner.truncate(0, 0)
        return runner.decode([BatchEntry(0, 0, tiny_prompt(9), True, tiny_prompt(2))]).copy()

    whole, last = logits(), (SIZE - 1) // PANEL
    for panels in ([0], [1, 2, 5], [3, last]):
        with scoring_only(np.array(panels), SIZE):
            narrowed = logits()
        listed = np.isin(np.arange(SIZE) // PANEL, panels)
        assert np.array_equal(narrowed, np.where(listed, whole, -np.inf))
    assert np.array_equal(logits(), whole)


class Text:
    def __init__(self, tokens):
        self.tokens = tokens


@pytest.fixture
def listed(monkeypatch):
    def tokens_for(tokens, answer=()):
        found = []
        monkeypatch.setattr(
            shortlist, "scoring_only", lambda panels, _: nullcontext(found.extend(panels))
        )
        request = SimpleNamespace(sequence=Text(tokens), draft=Draft())
        shortlists = shortlist.Shortlists(200_000)
        for more in ((), answer):
            tokens += more
            found.clear()
            with shortlists.applied([request]):
                pass
        return np.isin(np.arange(200_000) // PANEL, found)

    return tokens_for


def test_it_lists_common_tokens_special_ones_and_those_of_the_text(listed):
    tokens = listed([123_456, -5, *range(1000)])
    assert tokens[[0, 20_000, 123_456, 199_990]].all()
    assert tokens.mean() < 0.14


def test_a_text_of_late_tokens_gets_the_whole_vocabulary(listed):
    assert listed(np.random.default_rng(0).integers(110_000, 190_000, 300).tolist()).all()


def test_an_answers_late_tokens_widen_it_sooner_than_a_prompts_do(listed):
    common, late = list(range(1000)), list(range(110_000, 190_000, 10_000))
    assert listed(common + late).mean() < 0.14
    assert listed(common, late).all()
