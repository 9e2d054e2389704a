"""The runner's inputs and outputs beyond tokens and logits, on generated models."""

from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
from gguf import GGUFReader, dequantize

from foredraft.contracts.runner import ROOT, BatchEntry, Embeddings
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from tests.support.tiny_models import tiny_prompt, write_tiny_model

SETTINGS = ContextSettings(cells=512, slots=3, spare_branches=2, candidate_rows=4)
TEXT = list(tiny_prompt(24))


@pytest.fixture(params=["llama", "qwen35"])
def path(request, tmp_path):
    return write_tiny_model(tmp_path, request.param)


@pytest.fixture(params=[False, True], ids=["deferred", "asynchronous"])
def runner(request, path):
    settings = replace(SETTINGS, asynchronous=request.param, snapshots=4)
    return LlamaRunner(LlamaModel(path), settings)


def emptied(runner, entries, **options):
    output = runner.submit(entries, **options).wait()
    output = replace(output, values=output.values.copy())
    for entry in entries:
        runner.truncate(entry.slot, 0)
    return output


@pytest.mark.parametrize("has_top_k", [True, False])
def test_top_candidates_are_the_highest_logits_of_each_row(runner, has_top_k, monkeypatch):
    if not has_top_k:
        # No device can run this sampler.
        typical = llama_cpp.llama_sampler_init_typical
        monkeypatch.setattr(llama_cpp, "llama_sampler_init_top_k", lambda _: typical(0.5, 1))
    entries = [BatchEntry(0, 0, TEXT[:2], True, TEXT[2:4]), BatchEntry(1, 0, TEXT[5:], True)]
    logits = emptied(runner, entries).values
    top = emptied(runner, entries, candidates=True)
    assert top.candidates.shape == (4, runner.limits.candidates)
    assert np.array_equal(np.take_along_axis(logits, top.candidates, axis=1), top.values)
    assert np.array_equal(np.sort(logits)[:, -runner.limits.candidates :], np.sort(top.values))
    assert np.array_equal(emptied(runner, entries).values, logits)


def test_logits_come_instead_where_the_device_cannot_pick(runner):
    emptied(runner, [BatchEntry(0, 0, TEXT, True)], candidates=True)
    passes = [[BatchEntry(0, 0, TEXT[:1], True, TEXT[1:9])]]
    if runner.limits.spare_branches:
        passes.insert(0, [BatchEntry(0, 0, TEXT[:1], True, TEXT[1:3], [ROOT, ROOT])])
    for entries in passes:
        output = runner.submit(entries, candidates=True).wait()
        assert output.candidates is None
        values = output.values.copy()
        if entries[0].parents:
            runner.keep_branch(entries[0], [])
        runner.truncate(0, 0)
        first = emptied(runner, [BatchEntry(0, 0, TEXT[:1], True, TEXT[1:2])]).values
        assert np.allclose(values[:2], first, atol=0.05)


def test_the_embeddings_of_tokens_stand_in_for_them_beside_another_slots_text(runner, path):
    (stored,) = (t for t in GGUFReader(path).tensors if t.name == "token_embd.weight")
    table = dequantize(stored.data, stored.tensor_type)
    expected = emptied(runner, [BatchEntry(0, 0, TEXT, all_outputs=True)]).values
    runner.decode([BatchEntry(0, 0, TEXT[:4])])
    embeddings = Embeddings(np.ascontiguousarray(table[TEXT[4:20]], np.float32))
    image = BatchEntry(0, 4, [-1] * 16, embeddings=embeddings)
    beside = runner.decode([BatchEntry(1, 0, TEXT, True), image])
    assert np.allclose(beside, expected[-1], atol=0.05)
    assert np.allclose(runner.decode([BatchEntry(0, 20, TEXT[20:], True)]), expected[-1], atol=0.05)
