"""The sources of a forecast besides the table and the head, and what it does to a draft."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.runner import ROOT
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import DraftRequest
from foredraft.speculation.learning.forecasting import Forecaster, LastRow, context_of
from foredraft.speculation.learning.growth import Growth
from foredraft.speculation.learning.learner import Learner
from foredraft.speculation.learning.mentions import Mentions
from foredraft.speculation.learning.misses import Miss, rejected_nodes, votes_of
from foredraft.speculation.learning.mixer import Forecast

GREEDY = SimpleNamespace(is_greedy=True, noise_of=lambda *_: 0.0)
FILLER = list(range(100, 140))


def likeliest(tokens, ahead=(), misses=()):
    row = LastRow(np.zeros(200, np.float32), [tokens[-1]], None, list(misses))
    forecaster = Forecaster(Learner(200), row, Mentions(tokens), GREEDY, 0)
    forecast = forecaster.forecast(context_of(tokens, ahead), ahead, {})
    return forecast.tokens[forecast.chances.argmax()]


def test_of_a_common_words_places_the_one_near_a_rare_word_counts_most():
    the, river, bank, money = 1, 2, 3, 4
    text = [river, 50, the, bank, *FILLER, the, money, *range(60, 80)]
    assert likeliest([*text, river, 51, 52, the]) == bank


def test_a_passage_goes_on_past_a_word_that_was_changed():
    assert likeliest([1, 2, 3, 4, *FILLER, 1, 2, 99]) == 4


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(-2, 9), min_size=1), st.lists(st.integers(0, 12), max_size=4))
def test_votes_name_only_text_and_are_the_same_however_it_was_read(tokens, ahead):
    grown = []
    mentions = Mentions(grown)
    for token in tokens:
        grown.append(token)
        votes = mentions.votes(ahead)
    assert votes == Mentions(tokens).votes(ahead)
    assert {*votes.following, *votes.aligned} <= {token for token in tokens if token >= 0}
    assert sum(votes.following.values()) < 1


def test_what_followed_a_rejected_token_follows_the_sampled_one_or_itself_later():
    misses = [Miss(7, 0, [8], [1.0]), Miss(8, 1, [9], [1.0])]
    assert likeliest([1, 2], misses=misses) == 8
    assert likeliest([1, 2], (7,), misses) == 8
    assert likeliest([1, 2], (5,), misses) == 9


def test_a_rejected_token_counts_more_the_more_it_is_like_the_sampled_one():
    basis = SimpleNamespace(likeness=lambda token, _: {7: 0.9, 8: -0.2}[token])
    same, alike = votes_of([Miss(7, 0, [70], [1.0]), Miss(8, 0, [80], [1.0])], 2, 0, basis)
    assert not same
    assert alike[70] > 3 * alike[80] > 0


def chain(*chances):
    draft, node = Draft(), ROOT
    for token, chance in enumerate(chances):
        node = draft.add(node, token, "suffix", None, chance)
    return draft


def test_only_the_two_levels_past_the_last_accepted_node_are_misses():
    assert rejected_nodes(chain(1, 1, 1, 1), 0) == [(1, 0), (2, 1)]
    assert rejected_nodes(chain(1, 1), 1) == []


@pytest.mark.parametrize(
    ("offered", "forecast", "expected"), [(0.4, 0.8, 0.8), (0.4, 0.02, 0.02), (1.0, 0.5, 1.0)]
)
def test_a_forecast_revises_another_drafters_branch_unless_that_is_sure(
    offered, forecast, expected
):
    request = DraftRequest(None, SpeculativeConfig(), 8, True, chain(offered, 0.5, 0.5))
    growth = Growth(request, "learned", 0.1)
    growth.open(ROOT)
    growth.add(ROOT, Forecast([0], np.array([forecast]), np.zeros(0), 0))
    assert growth.draft.acceptance == pytest.approx([expected, expected / 2, expected / 4])
    assert request.draft.acceptance[0] == offered
