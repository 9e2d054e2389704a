"""Tree verification through the real library, on a generated llama."""

import random

import numpy as np
import pytest

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import Guidance
from foredraft.contracts.runner import ROOT, BatchEntry
from tests.support.scripted_model import generate
from tests.support.tiny_engines import (
    assert_no_cell_leaks,
    exact,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import tiny_prompt, write_tiny_model
from tests.support.tiny_vocabulary import WORD_IDS


@pytest.fixture
def engine(tmp_path):
    models = [write_tiny_model(tmp_path, "llama", seed) for seed in (0, 1)]
    loaded = load_tiny(*models, ctx_size=1536)
    yield loaded
    assert_no_cell_leaks(loaded)


def path_to(parents, node):
    return [] if node == ROOT else [*path_to(parents, parents[node]), node]


@pytest.mark.parametrize("seed", range(4))
def test_each_node_of_a_tree_has_the_logits_of_its_own_chain(engine, seed):
    runner, pick = engine.kv_cache.runner, random.Random(seed)

    def chain_logits(tokens):
        for start in range(0, len(tokens), 512):
            row = runner.decode([BatchEntry(2, start, tokens[start : start + 512], True)])[0].copy()
        runner.truncate(2, 0)
        return row

    texts = [list(tiny_prompt(520)), list(tiny_prompt(30, seed=1))]
    for slot, text in enumerate(texts):
        runner.decode([BatchEntry(slot, 0, text[:20])])
        runner.decode([BatchEntry(slot, 20, text[20:-1])])
    for _ in range(3):
        entries = []
        for slot, text in enumerate(texts):
            parents = [ROOT, ROOT, *(pick.randrange(-1, node) for node in range(2, 7))]
            drafted = pick.sample(WORD_IDS, len(parents))
            entries.append(BatchEntry(slot, len(text) - 1, text[-1:], True, drafted, parents))
        logits = runner.decode(entries).copy().reshape(len(entries), 8, -1)
        paths = [path_to(entry.parents, pick.randrange(-1, 7)) for entry in entries]
        for entry, path in zip(entries, paths, strict=True):
            runner.keep_branch(entry, path)
        for entry, text, rows, path in zip(entries, texts, logits, paths, strict=True):
            for node, row in enumerate(rows, ROOT):
                branch = [entry.draft[step] for step in path_to(entry.parents, node)]
                assert np.array_equal(row, chain_logits(text + branch))
            text += [*(entry.draft[node] for node in path), pick.choice(WORD_IDS)]
    for slot in range(len(texts)):
        runner.truncate(slot, 0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_trees_of_several_requests_leave_the_output_unchanged(engine, temperature, monkeypatch):
    runner, side_branch_won = engine.kv_cache.runner, []
    keep_branch = runner.keep_branch

    def recorded(entry, path):
        side_branch_won.append(any(entry.parents.index(entry.parents[n]) != n for n in path))
        keep_branch(entry, path)

    monkeypatch.setattr(runner, "keep_branch", recorded)
    speculation, guidance = SpeculativeConfig(draft_max=12), Guidance(1.5, tiny_prompt(20, seed=3))
    requests = [
        tiny_request(tiny_prompt(520), speculation, temperature),
        tiny_request(tiny_prompt(90, seed=1), speculation, temperature, guidance=guidance),
        tiny_request(tiny_prompt(60, seed=2), speculation, temperature),
    ]
    outcomes = run_together(engine, requests)
    assert set(side_branch_won) == {True, False}
    for request, outcome in zip(requests, outcomes, strict=True):
        assert exact(outcome) == exact(generate(engine, without_speculation(request)))
