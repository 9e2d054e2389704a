"""A fusion that stops matching llama.cpp's graphs changes no result, so this counts the matches."""

import ctypes
from collections import Counter
from dataclasses import replace

import pytest

from foredraft.contracts.runner import BatchEntry
from foredraft.llama import kernels
from foredraft.llama import library as llama_library
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.heads.runner import HeadRunner
from foredraft.llama.library import call
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from tests.heads.pairs import PAIRS
from tests.support.scripted_model import generate
from tests.support.tiny_engines import fixed, load_tiny, tiny_request
from tests.support.tiny_models import LAYERS, tiny_model, tiny_prompt

SETTINGS = ContextSettings(cells=256, slots=2)
TEXT = list(tiny_prompt(40))
PASSES = {
    "prefill": [BatchEntry(0, 0, TEXT, True), BatchEntry(1, 0, TEXT, True)],
    "one token": [BatchEntry(0, 40, TEXT[:1], True)],
    "a draft": [BatchEntry(1, 40, TEXT[:1], True, TEXT[1:4])],
}
# The layers share a scan of each attention mask, and half of a hybrid's layers are recurrent.
# Without "kept_sizes", attention has not recognized llama.cpp's caches.
ATTENTION = {"mask_scan": 1, "kept_sizes": LAYERS}
DENSE = ATTENTION | {"gated_ffn": LAYERS}
EXPERTS = DENSE | {"top_experts": LAYERS, "expert_sum": LAYERS}
DELTA_NET = dict.fromkeys(
    ("conv_state", "conv_silu", "delta_net_in_place", "kept_sizes"), LAYERS // 2
)
FUSIONS = {
    "llama": DENSE,
    "gemma3": ATTENTION | {"mask_scan": 2},
    "gemma4": ATTENTION | {"mask_scan": 2},
    "qwen3moe": EXPERTS,
    "qwen35": DENSE | DELTA_NET,
    # Each layer also has a shared expert.
    "qwen3next": EXPERTS | DELTA_NET | {"gated_ffn": 2 * LAYERS},
    "mamba": {"conv_state": LAYERS},
}
COSTLY = {"MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT", "GATED_DELTA_NET", "SSM_CONV", "RMS_NORM"}


@pytest.fixture
def planned(library_path):
    """What the kernels have planned: each fusion, and each operation that they left to ggml."""
    llama_library.initialize()
    if not (status := kernels.activate(invariant=True)).active:
        assert "lacks" in status.reason
        pytest.skip(status.reason)
    counts = Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
    def observer(what, node):
        name = call("op_desc", node, returns=ctypes.c_char_p) if what == b"stock" else what
        counts[name.decode()] += 1

    observe_plans = kernels.active_library()._c.foredraft_observe_plans
    observe_plans(observer)
    yield counts
    observe_plans(None)


@pytest.mark.parametrize("snapshots", [0, 4])
@pytest.mark.parametrize("architecture", FUSIONS)
def test_every_layer_is_fused_and_no_costly_operation_is_left_to_ggml(
    planned, tmp_path, architecture, snapshots
):
    model = LlamaModel(tiny_model(architecture).write(tmp_path / "model.gguf"))
    runner = LlamaRunner(model, replace(SETTINGS, snapshots=snapshots))
    for name, entries in PASSES.items():
        planned.clear()
        runner.decode(entries)
        fusions = {what: count for what, count in planned.items() if what.islower()}
        assert fusions == FUSIONS[architecture], name
        assert not COSTLY & planned.keys(), name
    runner.close()
    model.close()


@pytest.mark.parametrize("name", ["mtp-in-qwen35", "eagle3-llama"])
def test_a_head_gives_a_prompt_no_attention_and_accepted_tokens_no_logits(
    name, tmp_path, planned, monkeypatch
):
    engine, filled, scored = load_tiny(*PAIRS[name].write(tmp_path)), [], []

    def logits(self, entries):
        rows = LlamaRunner._logits(self, entries)
        if len(rows):
            scored.append([row.max() > 0 for row in rows])
        else:
            filled.append({"mask_scan", "gated_ffn"} & planned.keys())
        return rows

    def run(self, batch):
        planned.clear()
        LlamaRunner._run(self, batch)

    monkeypatch.setattr(HeadRunner, "_logits", logits)
    monkeypatch.setattr(HeadRunner, "_run", run)
    generate(engine, tiny_request(tiny_prompt(300), fixed(PAIRS[name].kind)))
    assert filled == [set(), set()]
    assert max(map(len, scored)) > 2
    assert all(rows == [False] * (len(rows) - 1) + [True] for rows in scored)
