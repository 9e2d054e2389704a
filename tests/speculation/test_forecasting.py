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
from foredraft.speculation.learning.forecasting import FEATURES, Forecaster, LastRow, context_of
from foredraft.speculation.learning.growth import Growth
from foredraft.speculation.learning.learner import Learner
from foredraft.speculation.learning.mentions import Mentions
from foredraft.speculation.learning.misses import Miss, rejected_nodes, votes_of
from foredraft.speculation.learning.mixer import Forecast, Mixer, fitted_network
from foredraft.speculation.learning.shapes import SHAPES, shapes_of

GREEDY = SimpleNamespace(is_greedy=True, noise_of=lambda *_: 0.0)
FILLER = list(range(100, 140))


def mentions_of(tokens):
    mentions = Mentions(tokens, lambda _: 1e-4)
    mentions.catch_up()
    return mentions


def forecast_of(tokens, ahead=(), misses=(), others=(), pieces=(b" word",)):
    logits = np.where(np.arange(200) == tokens[-1], 0, -12).astype(np.float32)
    row = LastRow(logits, [max(0, tokens[-1])], None, list(misses))
    forecaster = Forecaster(Learner(200), row, mentions_of(tokens), GREEDY, 0, shapes_of(pieces))
    return forecaster.forecast(context_of(tokens, ahead), ahead, dict(others))


def likeliest(*arguments, **options):
    forecast = forecast_of(*arguments, **options)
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
    mentions = mentions_of(grown)
    for token in tokens:
        grown.append(token)
        mentions.catch_up()
    votes = mentions.votes(ahead)
    assert votes == mentions_of(tokens).votes(ahead)
    named = {*votes.following, *votes.aligned, *votes.close, *mentions.topic}
    assert named <= {token for token in tokens if token >= 0}
    assert sum(votes.following.values()) < 1


def test_the_topic_moves_with_the_words_that_are_used():
    tokens = list(range(300))
    mentions = mentions_of(tokens)
    tokens += [50, 900]
    mentions.catch_up()
    assert mentions.topic[53] > mentions.topic[65] > 0
    assert 203 not in mentions.topic
    for token in [*range(1000, 1060), 200]:
        tokens.append(token)
        mentions.catch_up()
    assert 203 in mentions.topic
    assert 53 not in mentions.topic


def test_the_fitted_weights_are_for_these_features():
    assert fitted_network().features == FEATURES


@pytest.mark.parametrize(
    ("piece", "shape"),
    [
        (b" river", "starts a word"),
        (" écran".encode(), "starts a word"),
        (b" Paris", "starts with a capital"),
        (b"ing", "continues a word"),
        (b"7", "is a number"),
        (b"\n  ", "is white space"),
        (b'."', "ends a sentence"),
        (b" (", "is another sign"),
        (b"", "is another sign"),
    ],
)
def test_a_token_has_the_shape_of_its_text(piece, shape):
    assert SHAPES[shapes_of([piece])[0]] == shape


def test_the_rest_of_a_word_is_likelier_to_follow_again_than_the_next_word():
    def odds(piece):
        forecast = forecast_of([1, 2, *FILLER, 1], pieces=[b" a", b" Kil", piece, b" word"])
        chance = forecast.chances[forecast.tokens.index(2)]
        return chance / (1 - chance)

    assert odds(b"imanjaro") > 1.5 * odds(b" mountain")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.integers(-2, 199), max_size=300),
    st.integers(0, 199),
    st.lists(st.integers(0, 199), max_size=3),
    st.dictionaries(st.integers(0, 199), st.floats(0, 1), max_size=80),
)
def test_a_forecast_starts_with_the_other_drafters_tokens_and_holds_chances(
    text, last, ahead, others
):
    forecast = forecast_of([*text, last], ahead, others=others)
    assert forecast.tokens[: len(others)] == list(others)
    assert len(set(forecast.tokens)) == len(forecast.tokens)
    assert min(forecast.tokens) >= 0
    assert forecast.chances.min() >= 0
    assert forecast.chances.sum() <= 1.0001


def test_the_mixer_corrects_its_chances_by_what_comes():
    mixer, features = Mixer(), forecast_of([1, 2, *FILLER, 1]).activations[: len(FEATURES)]
    tokens = list(range(features.shape[1]))
    first = forecast = mixer.forecast(tokens, features, head=False, later=False)
    for _ in range(300):
        mixer.learn(forecast, -1)
        forecast = mixer.forecast(tokens, features, head=False, later=False)
    assert forecast.chances.sum() < first.chances.sum() / 3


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
