"""What need not cross to the host stays on the GPU, which here is one of ggml's RPC devices."""

import json
from pathlib import Path

import llama_cpp
import numpy as np
import pytest

from foredraft.contracts.recipe import SamplingConfig
from foredraft.llama.devices import Device
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.runner import LlamaRunner
from foredraft.llama.top_candidates import TopCandidates
from foredraft.loading.drafters import heads
from foredraft.speculation.drafters.models.chain import Chain
from tests.heads.pairs import PAIRS
from tests.support.rpc import GIB
from tests.support.scripted_model import generate
from tests.support.tiny_engines import fixed, load_tiny, run_together, tiny_request
from tests.support.tiny_models import tiny_prompt, write_tiny_model

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def logit_rows(monkeypatch):
    """How many whole rows of logits each pass fetched."""
    counts, logits = [], LlamaRunner._logits

    def counted(self, entries):
        counts.append(len(rows := logits(self, entries)))
        return rows

    monkeypatch.setattr(LlamaRunner, "_logits", counted)
    return counts


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_only_top_candidates_are_fetched_when_they_lead_to_the_same_tokens(
    gpus, tmp_path, architecture, logit_rows
):
    path = write_tiny_model(tmp_path, architecture)
    engine = load_tiny(path, rpc_servers=gpus(2 * GIB), batch_invariant=None)
    for settings, enough in [({"temperature": 0}, True), ({"top_k": 20}, True), ({}, False)]:
        sampling = SamplingConfig(seed=1, **settings)
        fields = {"speculation": fixed("suffix"), "sampling": sampling, "max_tokens": 24}
        whole = generate(engine, tiny_request(tiny_prompt(60), **fields))
        logit_rows.clear()
        top = generate(engine, tiny_request(tiny_prompt(60), top_logprobs=None, **fields))
        assert top.ids == whole.ids
        assert (sum(logit_rows) == 0) == enough


def test_the_longest_drafts_of_the_bundled_recipes_leave_top_k_on(gpus, tmp_path, logit_rows):
    recipes = [json.loads(path.read_text()) for path in RECIPES.rglob("*.json")]
    longest = max(each.get("speculative_config", {}).get("draft_max", 0) for each in recipes)
    path, config = write_tiny_model(tmp_path, "llama"), {"draft_max": longest}
    engine = load_tiny(path, None, config, rpc_servers=gpus(2 * GIB), batch_invariant=None)
    logit_rows.clear()
    request = tiny_request(tiny_prompt(60), fixed("suffix", longest), top_logprobs=None)
    assert generate(engine, request).drafted.accepted_tokens > 0
    assert sum(logit_rows) == 0


FAULTS = {
    "first ids": lambda values, ids: (values, np.broadcast_to(np.arange(64), ids.shape)),
    "ids out of range": lambda values, ids: (values, ids + (1 << 24)),
    "one token repeated": lambda values, ids: (values[:, [0] * 64], ids[:, [0] * 64]),
    "another row's": lambda values, ids: (values[::-1], ids[::-1]),
    "not numbers": lambda values, ids: (values * np.nan, ids),
    "no such operation": None,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_device_whose_top_k_is_wrong_sends_whole_rows(gpus, tmp_path, monkeypatch, fault):
    if spoil := FAULTS[fault]:
        read = TopCandidates.read
        monkeypatch.setattr(TopCandidates, "read", lambda *given: spoil(*read(*given)))
    else:
        typical = llama_cpp.llama_sampler_init_typical
        monkeypatch.setattr(llama_cpp, "llama_sampler_init_top_k", lambda _: typical(0.5, 1))
    path = write_tiny_model(tmp_path, "llama")
    engine = load_tiny(path, rpc_servers=gpus(2 * GIB), batch_invariant=None)
    assert any("Top-k on the GPU is off" in note for note in engine.info.degraded)
    whole = generate(engine, tiny_request(tiny_prompt(60)))
    assert generate(engine, tiny_request(tiny_prompt(60), top_logprobs=None)).ids == whole.ids


def test_the_plan_counts_the_buffers_of_top_k(gpus, tmp_path, monkeypatch):
    def compute_bytes():
        engine = load_tiny(path, rpc_servers=gpus(2 * GIB), batch_invariant=None)
        return [device.compute_bytes for device in engine.info.placement.devices]

    path = write_tiny_model(tmp_path, "llama")
    gpu, host = compute_bytes()
    monkeypatch.setattr(Device, "picks_candidates", False)
    plain_gpu, plain_host = compute_bytes()
    assert gpu >= plain_gpu and host > plain_host


@pytest.mark.parametrize("name", ["mtp-in-qwen35", "dflash-llama"])
def test_a_head_drafts_the_same_from_features_that_stay_on_the_device(
    gpus, tmp_path, name, logit_rows, monkeypatch, caplog
):
    pair, servers, rows_read, drafted = PAIRS[name], gpus(2 * GIB), [], []
    files, read, extend = pair.write(tmp_path, quantized=False), AuxHiddenStates.read, Chain.extend
    monkeypatch.setattr(AuxHiddenStates, "read", lambda s, r: (rows_read.extend(r), read(s, r))[1])
    monkeypatch.setattr(
        Chain, "extend", lambda s, row, *a: (drafted.append(row.max()), extend(s, row, *a))[1]
    )

    def run():
        engine = load_tiny(*files, rpc_servers=servers, batch_invariant=None, batch_size=96)
        requests = [
            tiny_request(tiny_prompt(length), fixed(pair.kind, 3), max_tokens=20, top_logprobs=None)
            for length in (200, 30)
        ]
        for each in (rows_read, drafted, logit_rows):
            each.clear()
        outcomes = [generate(engine, requests[0])]
        seen = len(rows_read), list(drafted), sum(logit_rows)
        outcomes += run_together(engine, requests)
        return [(o.ids, o.drafted.accepted_tokens) for o in outcomes], *seen

    answers, crossed, peaks, whole_rows = run()
    for loader in (heads.MtpLoader, heads.DflashLoader):
        monkeypatch.setattr(loader, "_reads_on_device", lambda *_: False)
    expected, crossed_before, expected_peaks, _ = run()
    assert answers == expected and all(accepted > 4 for _, accepted in answers)
    assert peaks == pytest.approx(expected_peaks, abs=1e-2)
    assert crossed < 20 < 200 < crossed_before
    assert whole_rows == 0 and not caplog.records
