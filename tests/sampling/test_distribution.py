"""Sampled tokens follow the target's distribution. The seeds are fixed, so nothing is flaky."""

import numpy as np
import pytest

from foredraft.sampling.noise import NoiseSource
from foredraft.sampling.truncation import Candidates
from tests.sampling.fakes import VOCABULARY, ByteVocabulary, random_rows, sample_all, sampler

SAMPLES = 3000
LARGE = ByteVocabulary(10_000)


def reference(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The textbook way, by sorting."""
    order = np.argsort(-row)
    chances = np.exp((row[order].astype(float) - row.max()) / temperature)
    if top_k:
        chances[top_k:] = 0
    chances /= chances.sum()
    chances[np.cumsum(chances) - chances >= top_p] = 0
    chances[chances < min_p * chances[0]] = 0
    return (chances / chances.sum())[np.argsort(order)]


def misfit(tokens, chances):
    """Pearson's chi-squared as a z-score, with tokens pooled by rank into some 40 classes."""
    order = np.argsort(-chances)
    before = np.cumsum(chances[order]) - chances[order]
    classes = np.unique(np.minimum(before * 40, 39).astype(int), return_inverse=True)[1]
    classes = classes[np.argsort(order)]
    expected = np.bincount(classes, chances) * len(tokens)
    seen = np.bincount(classes[tokens], minlength=len(expected))
    freedom = np.count_nonzero(expected) - 1
    seen, expected = seen[expected > 0], expected[expected > 0]
    return (((seen - expected) ** 2 / expected).sum() - freedom) / np.sqrt(2 * freedom)


@pytest.mark.parametrize("spread", [0.5, 3.0], ids=["flat", "peaked"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.2},
        {"top_k": 30, "top_p": 0.9},
    ],
    ids=str,
)
def test_sampled_tokens_follow_the_targets_distribution(spread, settings):
    (row,) = random_rows(1, 10_000, spread)
    tokens = sample_all(sampler(vocabulary=LARGE, **settings), [row] * SAMPLES)
    chances = reference(row, **settings)
    assert chances[tokens].min() > 0
    assert misfit(tokens, chances) < 4


def test_the_statistic_notices_a_slightly_wrong_temperature():
    (row,) = random_rows(1, 10_000, 3.0)
    tokens = sample_all(sampler(vocabulary=LARGE, temperature=1.15), [row] * SAMPLES)
    assert misfit(tokens, reference(row)) > 4


def test_first_tokens_follow_the_distribution_across_seeds():
    (row,) = random_rows(1)
    tokens = [sampler(seed=seed).sample(row).token for seed in range(SAMPLES)]
    assert misfit(tokens, reference(row)) < 4


def test_a_watermark_leaves_the_distribution_unchanged_across_keys():
    (row,) = random_rows(1, 10_000, 2.0)
    tokens = []
    for key in range(1500):
        watermark = {"keys": [key, -key, 7], "ngram_len": 2}
        marked = sampler(vocabulary=LARGE, seed=key, top_p=0.9, watermark=watermark)
        tokens.append(sample_all(marked, [row, row])[1])
    chances = reference(row, top_p=0.9)
    assert chances[tokens].min() > 0
    assert misfit(tokens, chances) < 4


@pytest.mark.parametrize("spread", [0.1, 1.0, 4.0])
def test_the_lazy_winner_is_the_argmax_under_noise_for_every_token(spread):
    for position, row in enumerate(random_rows(40, 10_000, spread)):
        noise = NoiseSource(3, 0, len(row)).at(position)
        full = noise._late_noise(np.arange(len(row)))
        np.maximum.at(full, noise._early_tokens, noise._early_noise)
        assert noise.winner(row, int(row.argmax()), 0.8, -1e30) == (row / 0.8 + full).argmax()


@pytest.mark.parametrize("spread", [0.5, 3.0, 6.0])
@pytest.mark.parametrize("top_p", [0.5, 0.95, 0.999])
def test_the_nucleus_ends_where_sorting_says(spread, top_p):
    for row in random_rows(10, 10_000, spread):
        order = np.argsort(-row)
        inside = np.count_nonzero(reference(row, top_p=top_p))
        candidates = Candidates(row, int(order[0]), 1.0, top_p=top_p)
        assert candidates._in_nucleus(row[order[max(0, inside - 2)]])
        assert not candidates._in_nucleus(row[order[inside + 1]])


def test_a_draft_that_shares_the_noise_agrees_far_more_often_than_chance():
    targets = random_rows(300, 10_000, 2.0)
    drafts = targets + random_rows(300, 10_000, 0.3, seed=1)
    live = sampler(vocabulary=LARGE, top_p=0.95)
    agreed = sum(
        live.sample_draft(draft, [])[0] == live.sample(target).token
        for target, draft in zip(targets, drafts, strict=True)
    )
    by_chance = sum(
        (reference(t) * reference(d)).sum() for t, d in zip(targets, drafts, strict=True)
    )
    assert by_chance < 10
    assert agreed > 210


def test_one_tokens_noise_is_the_same_alone_as_among_others():
    noise, tokens = NoiseSource(7, 0, 50_000).at(33), np.array([0, 1, 4097, 49_999])
    alone = [noise._late_noise_of(token) for token in tokens.tolist()]
    assert alone == pytest.approx(noise._late_noise(tokens), rel=1e-14)


def test_each_of_many_samplers_makes_a_block_of_noise_once(monkeypatch):
    blocks, make = [], NoiseSource._block
    monkeypatch.setattr(NoiseSource, "_block", lambda s, n: (blocks.append(n), make(s, n))[1])
    samplers = [sampler(seed=seed) for seed in range(40)]
    for _ in range(16):
        for each in samplers:
            each.sample(np.zeros(len(VOCABULARY.pieces), np.float32))
    assert blocks == [0] * 40
