"""The learned drafter's sources besides the table and the head."""

from collections import namedtuple
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.contracts.runner import ROOT
from foredraft.speculation.acceptance import Estimate
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafters.learned.candidates import (
    FEATURES,
    CandidateGenerator,
    LastRow,
    Occurrences,
    context_of,
)
from foredraft.speculation.drafters.learned.learner import Learner
from foredraft.speculation.drafters.learned.misses import Miss, rejected_nodes, votes_of
from foredraft.speculation.drafters.learned.reranker import fitted_reranker
from foredraft.speculation.drafters.learned.shapes import SHAPES, shapes_of

Candidates = namedtuple("Candidates", "tokens probabilities")
GREEDY = SimpleNamespace(is_greedy=True, noise_of=lambda *_: 0.0)
FILLER = list(range(100, 140))


def occurrences_in(tokens):
    text = Occurrences(tokens)
    text.catch_up()
    return text


def candidates_of(tokens, ahead=(), misses=(), others=(), pieces=(b" word",)):
    logits = np.where(np.arange(200) == tokens[-1], 0, -12).astype(np.float32)
    row = LastRow(logits, [max(0, tokens[-1])], None, list(misses))
    generator = CandidateGenerator(
        Learner(200), row, Occurrences(tokens), GREEDY, 0, shapes_of(pieces)
    )
    found, features = generator.features(context_of(tokens, ahead), ahead, dict(others))
    return Candidates(found, fitted_reranker().probabilities(features))


def likeliest(*arguments, **options):
    found = candidates_of(*arguments, **options)
    return found.tokens[found.probabilities.argmax()]


def test_what_followed_a_word_most_often_is_likeliest_to_follow_it_again():
    the, river, bank = 1, 2, 3
    assert likeliest([the, bank, 50, the, bank, *FILLER, the, river, 51, the]) == bank


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(-2, 9), min_size=1), st.integers(0, 12))
def test_votes_name_only_text_and_are_the_same_however_it_was_read(tokens, last):
    grown = []
    text = occurrences_in(grown)
    for token in tokens:
        grown.append(token)
        text.catch_up()
    votes = text.following(last)
    assert votes == occurrences_in(tokens).following(last)
    assert all(token >= 0 and (last, token) in pairwise(tokens) for token in votes)
    assert sum(votes.values()) < 1


def test_the_fitted_weights_are_for_these_features():
    assert fitted_reranker().features == FEATURES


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
        found = candidates_of([1, 2, *FILLER, 1], pieces=[b" a", b" Kil", piece, b" word"])
        probability = found.probabilities[found.tokens.index(2)]
        return probability / (1 - probability)

    assert odds(b"imanjaro") > 1.5 * odds(b" mountain")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.integers(-2, 199), max_size=300),
    st.integers(0, 199),
    st.lists(st.integers(0, 199), max_size=3),
    st.dictionaries(st.integers(0, 199), st.floats(0, 1), max_size=80),
)
def test_the_candidates_start_with_the_other_drafters_tokens(text, last, ahead, others):
    found = candidates_of([*text, last], ahead, others=others)
    assert found.tokens[: len(others)] == list(others)
    assert len(set(found.tokens)) == len(found.tokens)
    assert min(found.tokens) >= 0
    assert found.probabilities.min() >= 0
    assert found.probabilities.sum() <= 1.0001


def test_what_followed_a_rejected_token_follows_the_sampled_one_or_itself_later():
    misses = [Miss(7, 0, [8], [1.0]), Miss(8, 1, [9], [1.0])]
    assert likeliest([1, 2], misses=misses) == 8
    assert likeliest([1, 2], (7,), misses) == 8
    assert {8, 9} & set(candidates_of([1, 2], (5,), misses).tokens) == {9}


def test_a_rejected_token_counts_more_the_more_it_is_like_the_sampled_one():
    basis = SimpleNamespace(cosine_similarity=lambda token, _: {7: 0.9, 8: -0.2}[token])
    same, alike = votes_of([Miss(7, 0, [70], [1.0]), Miss(8, 0, [80], [1.0])], 2, 0, basis)
    assert not same
    assert alike[70] > 3 * alike[80] > 0


def chain(*probabilities):
    draft, node = Draft(), ROOT
    for token, probability in enumerate(probabilities):
        node = draft.append(node, token, "suffix", Estimate(probability, []))
    return draft


def test_only_the_two_levels_past_the_last_accepted_node_are_misses():
    assert rejected_nodes(chain(1, 1, 1, 1), 0) == [(1, 0), (2, 1)]
    assert rejected_nodes(chain(1, 1), 1) == []
