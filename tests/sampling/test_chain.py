"""The sampler chain, against the samplers of the pinned llama.cpp."""

import ctypes

import llama_cpp as lc
import numpy as np
import pytest
from pydantic import ValidationError

from foredraft.contracts.recipe import DEFAULT_SAMPLERS, SamplingConfig
from foredraft.llama.vocabulary import LlamaVocabulary
from tests.sampling.fakes import SIZE, ByteVocabulary, random_rows, row_of, sample_all, sampler
from tests.support.tiny_models import write_tiny_model

WIDE = ByteVocabulary(9000)
TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
CHOICES = {
    "temperature": (0, 0.4, 1, 1.7),
    "top_k": (0, 5, 40),
    "top_p": (1, 0.6, 0.95),
    "min_p": (0, 0.05),
    "typical_p": (1, 0.2, 0.9),
    "top_n_sigma": (-1, 1, 2.5),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0.02, 0.1, 0.6),
    "dynatemp_range": (0, 0.5, 2),
    "dynatemp_exponent": (1, 0.5),
    "min_keep": (0, 0, 4),
}


def native_chain(config, vocabulary=None):
    c, chain = config, lc.llama_sampler_chain_init(lc.llama_sampler_chain_default_params())
    makers = {
        "top_n_sigma": lambda: lc.llama_sampler_init_top_n_sigma(c.top_n_sigma),
        "top_k": lambda: lc.llama_sampler_init_top_k(c.top_k),
        "typ_p": lambda: lc.llama_sampler_init_typical(c.typical_p, c.min_keep),
        "top_p": lambda: lc.llama_sampler_init_top_p(c.top_p, c.min_keep),
        "min_p": lambda: lc.llama_sampler_init_min_p(c.min_p, c.min_keep),
        "xtc": lambda: lc.llama_sampler_init_xtc(c.xtc_probability, c.xtc_threshold, c.min_keep, 1),
        "temperature": lambda: lc.llama_sampler_init_temp_ext(
            c.temperature, c.dynatemp_range, c.dynatemp_exponent
        ),
        "adaptive_p": lambda: lc.llama_sampler_init_adaptive_p(
            c.adaptive_target, c.adaptive_decay, 1
        ),
        "infill": lambda: lc.llama_sampler_init_infill(vocabulary._vocab),
    }
    for name in c.samplers or DEFAULT_SAMPLERS:
        if name in makers:
            lc.llama_sampler_chain_add(chain, makers[name]())
    return chain


def native(chain, row):
    """The probability of each token, and the token that the chain selected, if it did."""
    data = np.zeros(len(row), TOKEN_DATA)
    data["id"], data["logit"] = np.arange(len(row)), row
    array = lc.llama_token_data_array(data.ctypes.data_as(lc.llama_token_data_p), len(row), -1, 0)
    lc.llama_sampler_apply(chain, ctypes.byref(array))
    left = np.frombuffer(ctypes.string_at(array.data, array.size * TOKEN_DATA.itemsize), TOKEN_DATA)
    probabilities = np.zeros(len(row))
    probabilities[left["id"]] = np.exp(left["logit"].astype(float) - left["logit"].max())
    return probabilities / probabilities.sum(), int(left["id"][array.selected])


def ours(row, vocabulary, **settings):
    request = {"top_logprobs": len(row), "processed_logprobs": True}
    top = sampler(vocabulary=vocabulary, request=request, **settings).sample(row).logprobs.top
    probabilities = np.zeros(len(row))
    probabilities[[token for token, _ in top]] = np.exp([logprob for _, logprob in top])
    return probabilities


def assert_as_native(row, vocabulary, **settings):
    chain = native_chain(SamplingConfig(**settings), vocabulary)
    expected, _ = native(chain, row)
    lc.llama_sampler_free(chain)
    # Its float32 sums can move an edge that lies far out in the tail by a few tokens.
    assert np.abs(ours(row, vocabulary, **settings) - expected).sum() < 5e-3, settings


@pytest.mark.parametrize(
    "own",
    [
        {"typical_p": 0.5},
        {"top_n_sigma": 1.5},
        {"xtc_probability": 1, "xtc_threshold": 0.03},
        {"dynatemp_range": 0.6},
        {"min_keep": 30},
    ],
)
def test_each_sampler_alone_puts_the_temperature_last_as_llama_cpp_does(own):
    for row in random_rows(5, 9000, spread=4):
        assert_as_native(row, WIDE, temperature=1.5, top_p=0.8, **own)


def test_any_mix_in_any_order_leaves_what_llama_cpp_leaves():
    random = np.random.default_rng(0)
    for row in random_rows(300, 9000, spread=4):
        settings = {name: random.choice(values).item() for name, values in CHOICES.items()}
        order = list(DEFAULT_SAMPLERS)
        if random.random() < 0.5:
            order = random.permutation(order)[:7].tolist()
        # llama.cpp's typical sampler gets a NaN entropy from a token of probability 0.
        earlier = order[: order.index("typ_p")] if "typ_p" in order else []
        if settings["typical_p"] < 1 and "top_n_sigma" in earlier:
            settings["top_n_sigma"] = -1
        if settings["typical_p"] < 1 and "temperature" in earlier:
            settings |= {"temperature": 1.7, "dynatemp_range": 0}
        assert_as_native(row, WIDE, samplers=order, **settings)


def test_adaptive_p_follows_llama_cpps_moving_average():
    settings = {"samplers": ["top_k", "adaptive_p"], "top_k": 20, "adaptive_target": 0.2}
    chain, live = native_chain(SamplingConfig(**settings)), sampler(**settings)._chain
    for row in random_rows(40):
        expected, token = native(chain, row)
        weights = np.exp(live.apply(row, 0))
        assert weights / weights.sum() == pytest.approx(expected, abs=1e-4)
        lc.llama_sampler_accept(chain, token)
        live.commit(token)


def test_the_infill_sampler_leaves_what_llama_cpps_does(tmp_path):
    vocabulary = LlamaVocabulary.open(write_tiny_model(tmp_path, "llama"))
    chain, ended = native_chain(SamplingConfig(samplers="ki", top_k=12), vocabulary), set()
    ends = list(vocabulary.end_tokens)
    for row in random_rows(200, vocabulary.size, spread=1.5).copy():
        # These tokens begin alike.
        row[256:286] += 3
        got, expected = ours(row, vocabulary, samplers="ki", top_k=12), native(chain, row)[0]
        assert got[ends].sum() == pytest.approx(expected[ends].sum(), abs=1e-4)
        assert np.delete(got, ends) == pytest.approx(np.delete(expected, ends), abs=1e-4)
        ended.add(got[ends].sum() > 0.5)
    assert ended == {True, False}


def test_xtc_acts_as_often_as_its_probability_says():
    rows = [row_of({1: 1.0, 2: 0.5})] * 2000
    tokens = sample_all(sampler(temperature=0, xtc_probability=0.3), rows)
    assert tokens.count(2) / len(rows) == pytest.approx(0.3, abs=0.04)


def test_penalties_apply_where_the_order_lists_them():
    def second(samplers):
        live = sampler(temperature=0, top_k=1, presence_penalty=2, samplers=samplers)
        return sample_all(live, [row_of({1: 1.0, 2: 0.5})] * 2)[1]

    assert [second(order) for order in ("ekt", "ket", "kt")] == [2, 1, 1]


@pytest.mark.parametrize(
    ("settings", "enough"),
    [
        ({"top_k": 20, "typical_p": 0.5, "xtc_probability": 0.5, "dynatemp_range": 0.5}, True),
        ({"top_k": 20, "temperature": 0, "xtc_probability": 0.5}, True),
        ({"top_k": 20, "top_n_sigma": 1}, False),
        ({"temperature": 0, "typical_p": 0.5}, False),
        ({"top_k": 20, "samplers": "pkt", "top_p": 0.5}, False),
    ],
)
def test_top_candidates_are_taken_only_where_they_give_the_whole_rows_token(settings, enough):
    assert sampler(**settings).needs_only(64) == enough
    if enough:
        live, rows = sampler(**settings), random_rows(100)
        tops = np.argpartition(rows, SIZE - 64)[:, -64:]
        tokens = [live.sample_candidates(r[t], t).token for r, t in zip(rows, tops, strict=True)]
        assert tokens == sample_all(sampler(**settings), rows)


@pytest.mark.parametrize(
    "given", ["kyt", "top_k;typ_p;temperature", ["Top-K", "tfs_z", "typical_p", "temp"]]
)
def test_samplers_are_named_as_llama_server_takes_them(given):
    assert SamplingConfig(samplers=given).samplers == ("top_k", "typ_p", "temperature")


def test_an_unknown_sampler_is_refused():
    with pytest.raises(ValidationError, match="should name only penalties"):
        SamplingConfig(samplers=["top_a"])
