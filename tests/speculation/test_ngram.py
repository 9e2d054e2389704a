import pytest

from foredraft.contracts.recipe import SpeculativeConfig
from tests.support.reciter import Reciter

KEY = [300, 301, 302]
FIRST, SECOND = [310, 311, 312, 313], [320, 321, 322, 323]


def drafts(spec_type, values, answer=(*KEY, 399, 398), **settings):
    """What is drafted in an answer that repeats a key, which `values` followed in the prompt."""
    prompt = [t for n, value in enumerate(values) for t in (400 + n, *KEY, *value)] + [10]
    settings = {"ngram_size_n": 3, "ngram_size_m": 4, "schedule": "fixed"} | settings
    server = Reciter()
    server.answer(prompt, answer, speculation=SpeculativeConfig(spec_type=spec_type, **settings))
    return [list(entries[0].draft) for entries in server.runner.passes if entries[0].draft]


@pytest.mark.parametrize("spec_type", ["ngram-simple", "ngram-map-k", "ngram-mod"])
def test_the_m_tokens_after_the_latest_occurrence_are_drafted(spec_type):
    assert drafts(spec_type, [FIRST, SECOND]) == [SECOND]


@pytest.mark.parametrize("spec_type", ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod"])
def test_a_shorter_match_than_n_drafts_nothing(spec_type):
    assert drafts(spec_type, [FIRST], ngram_size_n=4) == []


@pytest.mark.parametrize("spec_type", ["ngram-simple", "ngram-map-k", "ngram-map-k4v"])
def test_a_key_must_have_occurred_min_hits_times(spec_type):
    assert drafts(spec_type, [FIRST], ngram_min_hits=2) == []
    assert drafts(spec_type, [FIRST, FIRST], ngram_min_hits=2) == [FIRST]


def test_k4v_drafts_only_a_value_twice_as_common_as_the_others():
    assert drafts("ngram-map-k4v", [FIRST, FIRST, SECOND]) == [FIRST]
    assert drafts("ngram-map-k4v", [FIRST, SECOND]) == []


def test_a_map_drafts_no_more_than_held_the_last_time():
    answer = [*KEY, *FIRST[:2], 390, 391, 392, *KEY, 399]
    assert drafts("ngram-map-k", [FIRST], answer) == [FIRST, FIRST[:2]]


def test_ngram_mod_chains_lookups_from_different_places():
    values = [[310, 311, 312, 313], [350, 310, 311, 312, 340]]
    prompt_order = drafts("ngram-mod", values, (400, *KEY, 399), ngram_size_n=4, ngram_size_m=4)
    assert prompt_order == [[310, 311, 312, 313]]
    assert drafts("ngram-mod", values, (400, *KEY[:2], 399))[0] == [302, 350, 310, 311]


def test_drafts_are_bounded_by_draft_min_and_draft_max():
    assert drafts("ngram-simple", [FIRST], draft_max=2) == [FIRST[:2]]
    assert drafts("ngram-simple", [FIRST], draft_min=5) == []
