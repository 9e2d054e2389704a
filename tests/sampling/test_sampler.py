import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.errors import InvalidRequestError, ModelFailedError
from foredraft.contracts.requests import Guidance
from foredraft.sampling.rows import likeliest
from tests.sampling.fakes import (
    SIZE,
    VOCABULARY,
    favouring,
    random_rows,
    row_of,
    sample_all,
    sampler,
)

ROWS = random_rows(30)
BEST = ROWS.argmax(axis=1).tolist()


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(settings):
    assert sample_all(sampler(**settings), ROWS) == BEST


@pytest.mark.parametrize("seed", [0, -1, 2**64, -(10**5000)], ids=["0", "-1", "2^64", "huge"])
def test_any_seed_repeats_its_tokens_and_each_choice_has_its_own(seed):
    tokens = sample_all(sampler(seed=seed), ROWS)
    assert tokens == sample_all(sampler(seed=seed), ROWS)
    assert tokens != sample_all(sampler(seed=seed + 1), ROWS)
    assert tokens != sample_all(sampler(seed=seed, choice=1), ROWS)


def test_without_a_seed_the_tokens_differ():
    assert sample_all(sampler(seed=None), ROWS) != sample_all(sampler(seed=None), ROWS)


def test_logprobs_are_the_models_own():
    row = row_of({3: np.log(0.5), 4: np.log(0.3), 5: np.log(0.2)})
    request = {"top_logprobs": 5, "logit_bias": {5: 100}}
    sample = sampler(temperature=0.3, request=request).sample(row)
    assert sample.token == 5
    assert sample.logprobs.chosen == pytest.approx(np.log(0.2))
    assert [token for token, _ in sample.logprobs.top] == [3, 4, 5]
    assert np.exp([value for _, value in sample.logprobs.top]) == pytest.approx([0.5, 0.3, 0.2])


@pytest.mark.parametrize("count", [1, 20, 512, 600])
def test_the_likeliest_tokens_are_those_that_a_sort_finds(count):
    row = random_rows(1, 20_001)[0].round(1)
    row[-1] = 99
    assert likeliest(row, count).tolist() == np.argsort(-row, kind="stable")[:count].tolist()


@pytest.mark.parametrize("bias", [{SIZE: 1.0}, {-1: 1.0}, {3: float("nan")}])
def test_a_bad_logit_bias_is_refused(bias):
    with pytest.raises(InvalidRequestError) as error:
        sampler(request={"logit_bias": bias})
    assert error.value.param == "logit_bias"


def test_banning_every_token_is_the_requests_fault():
    with pytest.raises(InvalidRequestError, match="No token is left"):
        sampler(request={"logit_bias": {3: -np.inf}}).sample(row_of({3: 1.0}))


@pytest.mark.parametrize("row", [row_of({7: np.nan}, rest=0.0), row_of({})], ids=["nan", "-inf"])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5}, {"mirostat": 2}], ids=str)
def test_a_broken_row_is_the_models_fault(row, settings):
    with pytest.raises(ModelFailedError, match="NaN"):
        sampler(**settings).sample(row)


def test_ignore_eos_bans_every_end_token():
    for end in VOCABULARY.end_tokens:
        assert sampler().sample(favouring(end)).token == end
        sampled = sampler(request={"ignore_eos": True}).sample(favouring(end)).token
        assert sampled not in VOCABULARY.end_tokens


@pytest.mark.parametrize("scale", [-1.0, 0.0, 1.0, 2.5])
def test_guidance_follows_the_formula_on_log_probabilities(scale):
    def log_softmax(rows):
        return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))

    negatives = random_rows(30, seed=1)
    expected = log_softmax(negatives) + scale * (log_softmax(ROWS) - log_softmax(negatives))
    guided = sampler(temperature=0, request={"guidance": Guidance(scale, (1,))})
    tokens = [guided.sample(*pair).token for pair in zip(ROWS, negatives, strict=True)]
    assert tokens == expected.argmax(axis=1).tolist()


def test_guidance_keeps_a_banned_token_banned():
    guided = sampler(request={"guidance": Guidance(0.5, (1,))})
    assert guided.sample(row_of({3: 0.0}), row_of({4: 0.0})).token == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"top_p": 0.9},
        {"presence_penalty": 1, "frequency_penalty": 1, "repeat_penalty": 1.5, "repeat_last_n": 4},
        {"watermark": {"keys": [1, 2, 3], "ngram_len": 4}, "top_k": 50},
    ],
    ids=str,
)
def test_drafts_from_the_targets_own_rows_are_the_samples(settings):
    rows = ROWS + 3 * ROWS[0]
    live = sampler(request={"logit_bias": {5: 9}, "ignore_eos": True}, **settings)
    for start in range(0, len(rows), 6):
        ahead = []
        for row in rows[start : start + 6]:
            ahead.append(live.sample_draft(row, ahead)[0])
        assert sample_all(live, rows[start : start + 6]) == ahead


@pytest.mark.parametrize("length", [SIZE - 9, SIZE, SIZE + 9])
def test_a_draft_ignores_padding_and_gives_the_drafts_probability(length):
    row = np.full(length, -np.inf, dtype=np.float32)
    row[[3, 4]] = np.log([0.75, 0.25])
    row[SIZE:] = 100
    assert sampler(temperature=0).sample_draft(row, []) == (3, pytest.approx(0.75))
    assert sampler().sample_draft(row, [])[0] in (3, 4)


def test_a_broken_draft_row_is_a_draft_with_no_confidence():
    assert sampler().sample_draft(row_of({}, rest=np.nan), [])[1] == 0


positive = st.floats(min_value=0, exclude_min=True, allow_infinity=False)
extreme_settings = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.just(0) | positive,
        "top_p": st.floats(0, 1),
        "top_k": st.integers(-1, 2**31 - 1),
        "min_p": st.floats(0, 1),
        "repeat_penalty": positive,
        "repeat_last_n": st.integers(-1, 2**31 - 1),
        "dry_multiplier": positive,
        "dry_base": st.floats(1, allow_infinity=False),
        "dry_allowed_length": st.integers(1, 2**31 - 1),
        "dry_penalty_last_n": st.integers(-1, 2**31 - 1),
        "mirostat": st.sampled_from([0, 1, 2]),
        "mirostat_tau": positive,
        "mirostat_eta": positive,
        "watermark": st.just({"keys": [2**80] * 64, "ngram_len": 2}),
    },
)
finite_logits = st.floats(-(2.0**100), 2.0**100, width=32)


@pytest.mark.filterwarnings("error")
@given(extreme_settings, st.dictionaries(st.integers(0, 5), finite_logits, min_size=1))
def test_extreme_settings_still_sample_a_possible_token(settings, logits):
    live = sampler(request={"top_logprobs": 2}, **settings)
    for _ in range(8):
        assert 0 <= live.sample_draft(row_of(logits), [0])[1] <= 1
        sample = live.sample(row_of(logits))
        assert sample.token in logits
        assert np.isfinite(sample.logprobs.chosen)


@pytest.mark.parametrize(
    ("settings", "chances"),
    [
        ({"temperature": 1, "top_k": 2}, {3: 4 / 7, 4: 3 / 7}),
        ({"temperature": 1, "top_p": 0.8}, {3: 4 / 9, 4: 3 / 9, 5: 2 / 9}),
        ({"temperature": 0.5, "min_p": 0.5}, {3: 16 / 25, 4: 9 / 25}),
        ({"temperature": 0}, {3: 1}),
    ],
    ids=str,
)
def test_processed_logprobs_are_the_chances_that_truncation_leaves(settings, chances):
    row = row_of({3: np.log(4), 4: np.log(3), 5: np.log(2), 6: 0})
    request = {"top_logprobs": 10, "processed_logprobs": True}
    asking, plain = sampler(request=request, **settings), sampler(**settings)
    for _ in range(8):
        sample = asking.sample(row)
        assert sample.token == plain.sample(row).token
        top = {token: np.exp(logprob) for token, logprob in sample.logprobs.top}
        assert top == pytest.approx(chances, rel=1e-5)
        assert np.exp(sample.logprobs.chosen) == pytest.approx(chances[sample.token], rel=1e-5)
