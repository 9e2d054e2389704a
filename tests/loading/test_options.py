"""What a recipe's options do at load, on the CPU."""

import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
from gguf import GGUFWriter

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import LoraAdapter, ModelSpec
from foredraft.contracts.recipe import Recipe, SpeculativeConfig
from foredraft.kv_cache.tokens import common_prefix
from foredraft.llama import kernels
from foredraft.llama.devices import list_devices
from foredraft.loading.engine import check_spec, load_engine
from foredraft.loading.fit.budget import reclaimed
from foredraft.loading.fit.planner import plan_load
from foredraft.loading.measure import passes, records, threads
from foredraft.platform import cores, memory
from tests.support.scripted_model import generate
from tests.support.tiny_engines import OFF, exact, tiny_request
from tests.support.tiny_heads import eagle3_head
from tests.support.tiny_models import WIDTH, tiny_model, tiny_prompt, write_tiny_model
from tests.support.tiny_projector import write_tiny_projector

CHANGED = "blk.1.ffn_down.weight"


def spec_for(path, labels=(), **options):
    options = {"threads": 1, "ctx_size": 512} | options
    checkpoints = {"main": str(path)}
    recipe = Recipe(
        model_name="tiny", checkpoints=checkpoints, labels=labels, recipe_options=options
    )
    return ModelSpec(recipe, path)


def answer(spec):
    return generate(load_engine(spec), tiny_request(tiny_prompt(40), OFF, max_tokens=12))


def logprobs(outcome):
    return [token.logprobs.chosen for token in outcome.tokens]


def write_adapter(path, a, b, architecture="llama"):
    writer = GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_tensor(f"{CHANGED}.lora_a", a.astype(np.float32))
    writer.add_tensor(f"{CHANGED}.lora_b", b.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def llama(tmp_path):
    return write_tiny_model(tmp_path, "llama")


@pytest.mark.parametrize("quantized", [False, True])
def test_adapters_give_what_merging_them_into_the_weights_gives(tmp_path, quantized):
    model = tiny_model("llama")
    base = spec_for(model.write(tmp_path / "base.gguf", quantized))
    adapters = []
    for scale in (0.5, -2.0):
        a, b = model.noise(4, model.tensors[CHANGED].shape[1]), model.writing(WIDTH, 4)
        model.tensors[CHANGED] = model.tensors[CHANGED] + scale * b @ a
        adapters.append(LoraAdapter(write_adapter(tmp_path / f"{scale}.gguf", a, b), scale))
    merged = answer(spec_for(model.write(tmp_path / "merged.gguf", quantized)))
    adapted = answer(replace(base, lora=tuple(adapters)))
    # Quantizing rounds the merged weights otherwise, so a near tie may fall the other way.
    same = common_prefix(adapted.ids, merged.ids)
    assert same >= (8 if quantized else len(merged.ids))
    expected = pytest.approx(logprobs(merged)[:same], abs=0.15 if quantized else 0.01)
    assert logprobs(adapted)[:same] == expected
    assert logprobs(adapted) != pytest.approx(logprobs(answer(base)), abs=0.15)


@pytest.mark.parametrize("run", [check_spec, load_engine])
def test_an_adapter_for_another_model_is_refused(llama, tmp_path, run):
    path = write_adapter(tmp_path / "other.gguf", np.ones((4, 7)), np.ones((WIDTH, 4)))
    with pytest.raises(ModelLoadError, match=r"LoRA adapter .*other\.gguf.*incorrect shape"):
        run(replace(spec_for(llama), lora=(LoraAdapter(path),)))


@pytest.mark.parametrize(
    ("options", "metadata"),
    [
        ({"rope_freq_base": 500.0}, {"rope.freq_base": 500.0}),
        (
            {"rope_scaling": "linear", "rope_freq_scale": 0.25},
            {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
        ),
        (
            {"rope_scaling": "yarn", "rope_freq_scale": 0.25, "yarn_orig_ctx": 128},
            {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 4.0,
                "rope.scaling.original_context_length": 128,
            },
        ),
    ],
)
def test_rope_options_give_what_the_same_keys_in_the_gguf_give(llama, tmp_path, options, metadata):
    model = tiny_model("llama")
    model.metadata |= metadata
    stored = exact(answer(spec_for(model.write(tmp_path / "scaled.gguf"))))
    assert exact(answer(spec_for(llama, **options))) == stored != exact(answer(spec_for(llama)))


@pytest.mark.skipif(memory.locked_memory() is None, reason="the system does not say")
def test_mlock_locks_the_weights_or_says_that_it_could_not(llama, monkeypatch):
    before = memory.locked_memory()
    info = load_engine(spec_for(llama, mlock=True)).info
    assert memory.locked_memory() - before >= 0.9 * info.placement.devices[-1].weight_bytes
    assert info.degraded == ()
    monkeypatch.setattr(memory, "locked_memory", lambda: 0)
    assert "ulimit -l" in load_engine(spec_for(llama, mlock=True)).info.degraded[0]


def test_dropped_settings_are_in_degraded(llama):
    spec = spec_for(llama, ["coding"], ctx_size=None, gpu_layers=99, tensor_overrides=["exps=CPU"])
    info = load_engine(replace(spec, notes=("--control-vector is not supported.",))).info
    assert info.degraded == info.placement.notes
    for part in ("--control-vector", "no GPU for gpu_layers", "no tensor", "trained for no more"):
        assert part in " ".join(info.degraded)


def test_a_model_larger_than_free_memory_runs_from_its_file(small_model, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 610 << 20)
    engine = load_engine(spec_for(small_model, ubatch_size=32))
    assert engine.info.placement.paged
    assert "paged in from the file" in " ".join(engine.info.degraded)
    prompt = engine.kv_cache.runner.model.vocabulary.encode("one, two, three,")
    assert "four" in generate(engine, tiny_request(prompt, max_tokens=2)).text
    with pytest.raises(ModelLoadError, match=r"Too little memory.*mlock"):
        load_engine(spec_for(small_model, ubatch_size=32, mlock=True))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
@pytest.mark.slow
def test_under_an_address_space_limit_the_context_is_fitted_to_it(llama, tmp_path):
    model = tiny_model("llama")
    model.metadata["context_length"] = 1 << 22
    program = f"""
import resource, psutil, pathlib
from tests.loading.test_options import load_engine, spec_for
limit = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
path = pathlib.Path({str(model.write(tmp_path / "long.gguf"))!r})
print(load_engine(spec_for(path, ctx_size=None)).info.context_size)
"""
    assert 8192 <= int(subprocess.check_output([sys.executable, "-c", program])) < 1 << 20


def test_tuning_may_turn_flash_attention_off_only_where_the_context_then_fits(llama):
    def plan(free):
        present = [replace(device, free_bytes=free) for device in list_devices()]
        return plan_load(spec_for(llama, ctx_size=65536), present, tunes_flash_attn=True)

    roomy = plan(8 << 30)
    fused, unfused = (p.devices[-1].used_bytes for p in (roomy.placement, roomy.without_flash_attn))
    assert fused < unfused
    assert plan((512 << 20) + (fused + unfused) // 2).without_flash_attn is None


def test_the_learned_drafter_is_counted_and_is_left_out_sooner_than_fail_the_load(llama):
    def plan(free, spec_type="auto"):
        spec = spec_for(llama, mmap=False)
        speculation = SpeculativeConfig(spec_type=spec_type)
        spec = replace(
            spec, recipe=spec.recipe.model_copy(update={"speculative_config": speculation})
        )
        present = [replace(device, free_bytes=free) for device in list_devices()]
        return plan_load(spec, present, tunes_flash_attn=False)

    roomy, without = plan(8 << 30), plan(8 << 30, "suffix")
    learned = without.spare_bytes - roomy.spare_bytes
    assert learned == roomy.placement.devices[-1].draft_bytes > 0
    needed = (8 << 30) - roomy.spare_bytes
    assert roomy.max_learners > plan(needed).max_learners == 1
    tight = plan(needed - 1)
    assert tight.max_learners == 0 and "learned drafter is not used" in tight.placement.notes[0]
    with pytest.raises(ModelLoadError, match="Too little memory"):
        plan(needed - 1, "learned")


def test_a_second_load_reuses_the_cost_curve_unless_it_would_differ(llama, tmp_path, monkeypatch):
    runs, busy, measure = [], [False], passes._time_passes
    monkeypatch.setattr(passes, "_time_passes", lambda *a: runs.append(a) or measure(*a))
    monkeypatch.setattr(records.Disturbance, "happened", lambda _: busy[0])

    def load(**options):
        """The curve, and whether it was measured."""
        runs.clear()
        spec = replace(spec_for(llama, flash_attn=True, **options), tuning_folder=tmp_path / "kept")
        return load_engine(spec).stats().cost_curve, bool(runs)

    curve, measured = load()
    assert measured
    assert load() == (curve, False)
    assert load(ctx_size=1024) == (curve, False)
    (record,) = (tmp_path / "kept").iterdir()
    for damage in ("{", '{"passes": [[2, -1]], "disturbed": false}'):
        record.write_text(damage)
        assert load()[1]
    busy[0] = True
    assert [load(cache_type_k="q8_0")[1] for _ in range(2)] == [True, False]
    busy[0] = False
    assert [load(cache_type_k="q8_0")[1] for _ in range(2)] == [True, False]


def test_batch_invariance_is_the_targets_own_and_is_lost_with_a_reason(llama, monkeypatch):
    engine = load_engine(spec_for(llama, batch_invariant=True))
    if engine.info.kernels == "stock":
        pytest.skip(engine.info.kernels_reason)
    assert (engine.info.batch_invariant, engine.info.batch_invariant_reason) == (True, None)
    # Read before and after each of the target's passes.
    found = iter(["a draft's kernel", None, None, "a late kernel"])
    monkeypatch.setattr(kernels, "take_variance", lambda: next(found))
    generate(engine, tiny_request(tiny_prompt(8), OFF, max_tokens=1))
    engine.stats()
    assert engine.info.batch_invariant
    generate(engine, tiny_request(tiny_prompt(8), OFF, max_tokens=4))
    engine.stats()
    assert (engine.info.batch_invariant, engine.info.batch_invariant_reason) == (
        False,
        "a late kernel",
    )
    assert engine.info.degraded == ("batch_invariant does not hold: a late kernel.",)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kernels": "stock"}, "the recipe asks for them"),
        ({"flash_attn": False}, "flash attention"),
    ],
)
def test_a_model_that_cannot_be_batch_invariant_says_why(llama, options, reason):
    info = load_engine(spec_for(llama, **options)).info
    assert not info.batch_invariant
    assert reason in info.batch_invariant_reason or info.kernels_reason not in (None, reason)


def test_the_check_finds_faults_whatever_memory_is_free(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 0)
    check_spec(spec_for(llama, ctx_size=1 << 30))
    with pytest.raises(ModelLoadError, match="names 'CUDA7'"):
        check_spec(spec_for(llama, device="CUDA7"))
    model = tiny_model("llama")
    del model.tensors[CHANGED]
    with pytest.raises(ModelLoadError, match="ffn_down"):
        check_spec(spec_for(model.write(tmp_path / "cut.gguf")))


def test_a_running_copys_memory_counts_as_free_when_planning_its_replacement(llama):
    (host,) = (
        replace(device, free_bytes=1 << 30) for device in list_devices() if device.kind == "cpu"
    )
    running = plan_load(spec_for(llama, ctx_size=65536), [host], tunes_flash_attn=False).placement
    taken = replace(host, free_bytes=host.free_bytes - running.devices[-1].used_bytes)
    assert reclaimed([taken], [running]) == [host]


def test_a_context_beyond_all_memory_is_refused_at_once(llama):
    with pytest.raises(ModelLoadError, match=r"2147483647 tokens takes 20\d\d\.0 GiB.*ctx_size"):
        load_engine(spec_for(llama, ctx_size=2**31 - 1))


def test_the_check_tells_a_projector_from_another_file(llama, tmp_path):
    check_spec(replace(spec_for(llama), mmproj_path=write_tiny_projector(tmp_path)))
    with pytest.raises(ModelLoadError, match="projector"):
        check_spec(replace(spec_for(llama), mmproj_path=llama))


def test_an_image_projector_is_given_room(llama, tmp_path):
    (projector := tmp_path / "mmproj.gguf").write_bytes(bytes(1 << 20))
    plain, seeing = (
        plan_load(
            replace(spec_for(llama), mmproj_path=path), list_devices(), tunes_flash_attn=False
        )
        for path in (None, projector)
    )
    assert (
        seeing.placement.devices[-1].weight_bytes - plain.placement.devices[-1].weight_bytes
        == 1 << 20
    )


def test_a_head_that_only_auto_found_cannot_stop_the_load(llama, tmp_path):
    head = eagle3_head(target_width=2 * WIDTH).write(tmp_path / "head.gguf")
    info = load_engine(replace(spec_for(llama), draft_path=head)).info
    assert (info.drafters, info.placement.draft_device) == (("suffix", "learned"), None)
    assert info.degraded[0].startswith("head.gguf is not used. The draft-eagle3 head")


def test_default_threads_follow_the_free_cores_and_a_stated_count_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "thread_counts", lambda: [2])
    monkeypatch.setattr(cores.FreeCores, "in_use", lambda self, _: nullcontext(self.count))
    path, answers = write_tiny_model(tmp_path, "llama"), []
    assert load_engine(spec_for(path, threads=2)).kv_cache.runner.settings.free_cores is None
    engine = load_engine(spec_for(path, threads=None))
    runner, request = engine.kv_cache.runner, tiny_request(tiny_prompt(40), OFF, max_tokens=4)
    for free, used in ((1, 1), (64, 2)):
        runner.settings.free_cores.count = free
        answers.append(generate(engine, request).ids)
        assert llama_cpp.llama_n_threads(runner.native) == used
        assert runner.short_of_cores == (used < 2)
    assert answers[0] == answers[1]
