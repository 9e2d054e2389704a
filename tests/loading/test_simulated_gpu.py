"""Experts on the CPU, beside a simulated GPU that uploads them as a real one does."""

import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from foredraft.contracts.cost_model import Upload
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.runner import BatchEntry
from foredraft.llama import kernels
from foredraft.llama.breakdown import HOST, memory_breakdown
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.devices import list_devices
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading import check, self_test
from foredraft.loading import engine as loading
from foredraft.loading.measure import uploads
from foredraft.loading.measure.expert_cache import CacheTrial
from foredraft.loading.measure.records import Disturbance
from tests.heads.pairs import PAIRS
from tests.support.memory_account import about, exact_breakdown
from tests.support.rpc import GIB
from tests.support.scripted_model import generate
from tests.support.simulated_gpu import gpu_for_children, simulated_gpu
from tests.support.tiny_engines import OFF, fixed, load_tiny, tiny_request
from tests.support.tiny_models import LAYERS, WIDTH, add_experts, tiny_model, tiny_prompt

MIB = 1 << 20
ON_CPU = {"cpu_moe_layers": "all", "batch_invariant": None, "ctx_size": 4096}
# A 30B mixture's costs. The CPU is faster up to 200 rows.
UPLOAD = Upload(200, 1.2, 0.0003)
CURVE = ((1, 0.03), (32, 0.25), (64, 0.45))


@pytest.fixture
def gpu(runners):
    """Plugs a card in, and frees the test's models before it goes."""
    with ExitStack() as stack:
        yield lambda memory=2 * GIB, **card: stack.enter_context(simulated_gpu(memory, **card))
        for resource in [*reversed(runners), *dict.fromkeys(r.model for r in runners)]:
            resource.close()


@pytest.fixture
def mixture(tmp_path):
    """Its experts have as much say in the logits as a real model's."""
    model = tiny_model("qwen3moe", wandering=2)
    return model.write(tmp_path / "mixture.gguf", quantized=False)


@pytest.fixture
def hybrid(tmp_path):
    """Delta nets, which need checkpoints, with experts."""
    model = tiny_model("qwen35")
    model.architecture = "qwen35moe"
    model.metadata["expert_shared_feed_forward_length"] = WIDTH
    for layer in range(LAYERS):
        add_experts(model, layer, "post_attention_norm")
        model.add(f"blk.{layer}.", ffn_gate_inp_shexp=model.noise(WIDTH))
        for part in ("gate", "up", "down"):
            shared = model.tensors.pop(f"blk.{layer}.ffn_{part}.weight")
            model.tensors[f"blk.{layer}.ffn_{part}_shexp.weight"] = shared
    return model.write(tmp_path / "hybrid.gguf")


@pytest.fixture
def stated_upload(monkeypatch):
    monkeypatch.setattr(uploads, "measure_upload", lambda *_: UPLOAD)


def words(engine, speculation=OFF):
    return generate(engine, tiny_request(tiny_prompt(240), speculation, max_tokens=16)).ids


def prompt_request(length, seed=0, **fields):
    fields = {"max_tokens": 1, "cache_prompt": True, "top_logprobs": None} | fields
    return tiny_request(tiny_prompt(length, seed), OFF, **fields)


def uploads_until_done(engine, card, request):
    """How many times over the experts are uploaded."""
    card.take_counts()
    engine.submit(request)
    scheduler = engine.scheduler
    while any(each.request is request for each in (*scheduler.running, *scheduler.waiting)):
        engine.step()
    return card.uploaded_experts / engine.info.placement.devices[-1].expert_bytes


@pytest.fixture
def split(gpu, hybrid, stated_upload):
    card = gpu(skips_arithmetic=True)
    return load_tiny(hybrid, curve=CURVE, **ON_CPU, ubatch_size=1024, expert_cache_mb=0), card


def test_uploaded_experts_give_the_cpus_answer_and_come_from_pinned_memory(
    gpu, mixture, stated_upload
):
    expected, card = words(load_tiny(mixture)), gpu()
    engine = load_tiny(mixture, **ON_CPU, expert_cache_mb=0, kernels="stock")
    card.take_counts()
    assert words(engine) == expected
    assert card.uploaded_experts > card.uploaded_pageable == 0
    assert engine.info.degraded == ()


@pytest.mark.parametrize("paged", [False, True], ids=["repacked", "offloaded"])
def test_a_cache_on_the_cpu_beside_a_gpu_is_counted_and_restored(gpu, mixture, paged):
    if not kernels.activate(invariant=True).active:
        pytest.skip("the kernels do not run here")
    gpu()
    devices = [each for each in list_devices() if each.name == "SIM0"]
    model = LlamaModel(mixture, devices, 2, paged=paged)
    runner = LlamaRunner(model, ContextSettings(cells=8192, slots=1))
    counted = memory_breakdown(runner, devices)[HOST].cache
    assert counted == about(exact_breakdown(runner, devices)[HOST].cache)
    runner.decode([BatchEntry(0, 0, list(tiny_prompt(100)))])
    state, draft = runner.save(0, partial=False), [BatchEntry(0, 100, [5], True, [6, 7])]
    expected = runner.decode(draft)[0].copy()
    runner.truncate(0, 0)
    runner.decode([BatchEntry(0, 0, list(tiny_prompt(120, 1)))])
    runner.decode([BatchEntry(0, 120, [5], True)])
    runner.restore(0, state, partial=False)
    assert (runner.decode(draft)[0] == expected).all()


def test_a_long_prompt_uploads_once_for_each_micro_batch_and_leaves_checkpoints(split):
    engine, card = split
    assert uploads_until_done(engine, card, prompt_request(3000)) <= 3
    edited = prompt_request(3000)
    edited = replace(edited, prompt=(*edited.prompt[:2500], *tiny_prompt(50, 1)))
    assert generate(engine, edited).finished.cached_tokens >= 2048


def test_beside_a_reply_a_long_prompt_uploads_at_most_twice_as_much(split):
    engine, card = split
    engine.submit(prompt_request(8, 1, max_tokens=500))
    for _ in range(4):
        engine.step()
    assert uploads_until_done(engine, card, prompt_request(3000)) <= 2 * 3
    assert engine.scheduler.running


@pytest.mark.parametrize("chunks_before", [1, 2])
def test_a_short_turn_waits_for_no_further_chunk(split, chunks_before):
    engine, card = split
    engine.submit(prompt_request(3000))
    for _ in range(chunks_before):
        engine.step()
    assert uploads_until_done(engine, card, prompt_request(100, 1)) == 0


def test_a_long_draft_stays_on_the_cpu_where_that_is_faster(split):
    engine, card = split
    card.take_counts()
    engine.kv_cache.runner.decode([BatchEntry(0, 0, [1], True, [2] * 64)])
    assert card.splits > LAYERS and card.uploaded_experts == 0


@pytest.mark.parametrize(("cpu_row", "least_rows"), [(0.002, 470), (0.007, 115), (0.1, 0)])
def test_a_load_finds_the_fixed_part_and_from_where_uploads_pay(cpu_row, least_rows):
    def timed(rows, uploading):
        read = 1 - (1 - 1 / 32) ** rows
        return 1.2 * read + 0.0003 * rows if uploading else 0.4 * read + cpu_row * rows

    found = uploads.measure_upload(timed, 2048, 1 / 32)
    assert found == pytest.approx((least_rows, 1.2, 0.0003), rel=0.05)


@pytest.mark.parametrize("cpu_share", [0, 0.5])
def test_a_cache_of_experts_changes_no_answer_and_is_in_the_plan(gpu, mixture, runners, cpu_share):
    expected, card = words(load_tiny(mixture)), gpu()
    engine = load_tiny(mixture, **ON_CPU, expert_cache_mb=1, expert_cache_cpu_share=cpu_share)
    assert words(engine, fixed("suffix")) == expected
    planned, target = engine.info.placement.devices[0], runners[-1]
    device = next(each for each in list_devices() if each.name == planned.name)
    assert planned.expert_cache_bytes > MIB / 2
    assert exact_breakdown(target, [device])[device.name].cache == about(
        planned.cache_bytes + planned.expert_cache_bytes
    )
    assert card.allocated == about(planned.used_bytes, padding=planned.compute_bytes // 10)
    assert (target.settings.expert_cache_cpu_share, engine.info.degraded) == (cpu_share, ())


def test_a_cache_of_experts_that_is_wrong_is_turned_off(gpu, mixture):
    expected = words(load_tiny(mixture))
    gpu(broken=b"moe_cache.0.")
    engine = load_tiny(mixture, **ON_CPU, expert_cache_mb=1)
    assert engine.info.degraded == (
        "The cache of experts is off, since it changed the model's logits.",
    )
    assert engine.info.placement.devices[0].expert_cache_bytes == 0
    assert words(engine) == expected


def test_a_restart_reuses_the_caches_trial_and_the_conversations_on_disk(gpu, mixture, tmp_path):
    gpu()
    request = prompt_request(150)
    options = ON_CPU | {"threads": 1, "expert_cache_mb": 1, "expert_cache_cpu_share": 0.5}
    recipe = Recipe(model_name="tiny", checkpoints={"main": str(mixture)}, recipe_options=options)
    spec = ModelSpec(recipe, mixture, cache_folder=tmp_path / "cache", tuning_folder=tmp_path)

    def cached_tokens():
        with closing(loading.load_engine(spec)) as engine:
            return generate(engine, request).finished.cached_tokens

    assert check.prepare(spec)[0].without_expert_cache
    assert cached_tokens() == 0
    assert not check.prepare(spec)[0].without_expert_cache
    assert cached_tokens() > 100


def test_a_trial_on_a_busy_machine_stands_only_until_a_load_finds_it_idle(
    gpu, mixture, monkeypatch, tmp_path
):
    gpu()
    options = ON_CPU | {"threads": 1, "expert_cache_mb": 1}
    recipe = Recipe(model_name="tiny", checkpoints={"main": str(mixture)}, recipe_options=options)
    trials = []
    monkeypatch.setattr(loading, "try_cache", lambda *_: trials.append(1) or CacheTrial(None))

    def is_tried(busy):
        trials.clear()
        monkeypatch.setattr(Disturbance, "happened", lambda _: busy)
        loading.load_engine(ModelSpec(recipe, mixture, tuning_folder=tmp_path)).close()
        return bool(trials)

    assert [is_tried(busy) for busy in (True, True, False, False)] == [True, False, True, False]


def test_a_cache_of_experts_with_nothing_to_hold_is_reported(mixture):
    assert "expert_cache_mb has no effect" in load_tiny(mixture, expert_cache_mb=1).info.degraded[0]


@pytest.mark.slow
@pytest.mark.parametrize("pays", [True, False])
def test_a_cache_takes_the_place_of_resident_experts_only_if_its_trial_shows_a_gain(
    gpu, moe_model, monkeypatch, stated_upload, tmp_path, pays
):
    trial = CacheTrial(None, 0.9, cached=0.2 if pays else 1.0, all_hits=0.1)
    monkeypatch.setattr(loading, "try_cache", lambda *_: trial)
    card = gpu(400 * MIB, skips_arithmetic=True)
    options = {"ctx_size": 1024, "gpu_margin_mb": 0, "batch_invariant": None}
    engine = load_tiny(moe_model, **options)
    gpu_use = engine.info.placement.devices[0]
    assert (gpu_use.expert_cache_bytes > 0) == pays
    assert (gpu_use.expert_bytes > gpu_use.expert_cache_bytes) != pays
    assert 0.85 * card.memory < card.allocated <= card.memory


@pytest.mark.parametrize(
    ("pair", "buffer"), [("mtp-in-qwen35", b"h_nextn_dev"), ("dflash-llama", b"layer_inp_dev")]
)
def test_a_head_whose_features_arrive_wrong_on_the_gpu_gets_them_from_the_host(
    gpu, tmp_path, pair, buffer
):
    card, files = gpu(), PAIRS[pair].write(tmp_path, quantized=False)

    def drafted():
        engine = load_tiny(*files, batch_invariant=None)
        outcome = generate(engine, tiny_request(tiny_prompt(60), fixed(PAIRS[pair].kind, 3)))
        return engine.info.degraded, outcome.drafted.accepted_tokens

    notes, accepted = drafted()
    card.broken = buffer
    (note,), accepted_from_host = drafted()
    assert notes == () and "gets its features by way of the host" in note
    assert accepted_from_host == accepted > 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "draft_device"),
    [
        ("mtp-in-qwen35", None),
        ("eagle3-llama", None),
        ("dflash-llama", None),
        ("dflash-llama", "cpu"),
    ],
)
def test_the_plan_has_room_for_the_features_that_a_head_reads(gpu, tmp_path, pair, draft_device):
    card, files = gpu(), PAIRS[pair].write(tmp_path, quantized=False)
    options = {"batch_invariant": None, "ctx_size": 8192, "batch_size": 8192, "ubatch_size": 1024}
    engine = load_tiny(*files, {"draft_device": draft_device}, **options)
    generate(engine, tiny_request(tiny_prompt(1100), fixed(PAIRS[pair].kind), max_tokens=4))
    spare = engine.info.placement.devices[0].used_bytes - card.allocated
    # One layer's features take 2 MiB for a batch, and a quarter of one for a micro-batch.
    assert -MIB // 16 < spare < MIB // 2


def test_kernels_that_fail_on_pinned_weights_give_way_to_the_stock_ones(gpu, mixture, monkeypatch):
    if not kernels.activate().active:
        pytest.skip("the kernels do not run here")
    evaluate = self_test._PinnedGraph.evaluate
    monkeypatch.setattr(self_test._PinnedGraph, "evaluate", lambda *given: -evaluate(*given))
    gpu()
    engine = load_tiny(mixture, **ON_CPU, expert_cache_mb=0)
    assert (engine.info.kernels, kernels.active_library()) == ("stock", None)
    assert "in pinned memory" in engine.info.degraded[0]
    assert len(words(engine)) == 16


PROGRAM = """
import sys, psutil
from pathlib import Path
from tests.support.scripted_model import generate
from tests.support.tiny_engines import fixed, load_tiny, tiny_request
from tests.support.tiny_models import tiny_prompt

before = psutil.Process().num_threads()
options = {"threads": 4, "batch_invariant": None, "cpu_moe_layers": int(sys.argv[2])}
engine = load_tiny(Path(sys.argv[1]), **options, expert_cache_mb=0)
generate(engine, tiny_request(tiny_prompt(100), fixed("suffix"), max_tokens=8))
print(psutil.Process().num_threads() - before)
"""


@pytest.mark.slow
def test_a_model_that_is_wholly_on_the_gpu_starts_no_thread_for_its_embeddings(mixture):
    def threads_made(cpu_moe_layers):
        command = [sys.executable, "-c", PROGRAM, mixture, str(cpu_moe_layers)]
        return int(subprocess.check_output(command, timeout=120))

    with gpu_for_children(2 * GIB, skips_arithmetic=True):
        assert threads_made(0) == 0 < threads_made(1)
