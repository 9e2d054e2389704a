"""After a restart with other settings, the disk gives the cells of a cold run, or none."""

import shutil
from dataclasses import replace
from typing import Literal, get_args, get_origin

import numpy as np
import pytest

from foredraft.contracts.model import LoraAdapter, ModelSpec
from foredraft.contracts.recipe import Recipe, RecipeOptions, SpeculativeConfig
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.quantize import quantize
from foredraft.loading import cache_identity
from foredraft.loading import engine as loading
from foredraft.loading.cache_identity import BATCH_OPTIONS, NEUTRAL_OPTIONS
from tests.heads.pairs import PAIRS
from tests.loading.test_options import write_adapter
from tests.support.scripted_model import StatedCurve, generate
from tests.support.tiny_engines import OFF, SLOW_TARGET, exact, tiny_request, without_speculation
from tests.support.tiny_models import (
    ARCHITECTURES,
    HEAD_WIDTH,
    tiny_model,
    tiny_prompt,
    write_tiny_model,
)

BASE = {"threads": 1, "ctx_size": 512, "batch_invariant": True, "device": "cpu"}
REQUEST = tiny_request(tiny_prompt(150), OFF, cache_prompt=True, max_tokens=4)
# For options whose type does not say what a sensible value is.
VALUES = {
    "ctx_size": 8192,
    "device": None,
    "tensor_overrides": ("exps=CPU",),
    "tensor_split": (1.0,),
    "chat_template": "chatml",
    "chat_template_kwargs": {"enable_thinking": False},
    "batch_size": 64,
    "ubatch_size": 32,
    "spec_type": "none",
    "draft_device": "cpu",
    "drafters": {"suffix": {"draft_max": 3}},
}
# Each of these takes a file or a server, and has a test of its own.
APART = {"lora", "rpc_servers", "draft_model"}


def other_values(section, name):
    """Made from the field's type, so that a new option is tried without being listed."""
    field = section.model_fields[name]
    if name in VALUES:
        return [VALUES[name]]
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    choices += [True, False] * (bool in kinds) + [2] * (int in kinds) + [0.5] * (float in kinds)
    choices = [value for value in choices if value != BASE.get(name, field.default)]
    assert choices, f"Give {name} a value in VALUES."
    return choices[:2] if bool in kinds else choices[-1:]


def changes(section):
    names = [name for name in section.model_fields if name not in APART]
    return [(name, value) for name in names for value in other_values(section, name)]


@pytest.fixture
def load(tmp_path, monkeypatch, runners):
    """Ends the engine before, as a restart does."""
    measure, engines = loading.measure_curve, []

    def stated(runner, model, cell_bytes, _folder, setup, watch):
        measure(runner, model, cell_bytes, tmp_path / "tuning", "", watch)
        return StatedCurve(SLOW_TARGET)

    def stop():
        if engines:
            engines.pop().close()
            for resource in [*reversed(runners), *dict.fromkeys(r.model for r in runners)]:
                resource.close()

    def load(path, options=(), speculation=(), cache="cache", **files):
        stop()
        recipe = Recipe(
            model_name="tiny",
            checkpoints={"main": str(path)},
            recipe_options=BASE | dict(options),
            speculative_config=dict(speculation),
        )
        engines.append(
            loading.load_engine(ModelSpec(recipe, path, cache_folder=tmp_path / cache, **files))
        )
        return engines[0]

    monkeypatch.setattr(loading, "measure_curve", stated)
    load.stop = stop
    return load


def hits(engine):
    """Whether the disk had the prompt. If so, the answer must be that of a cold run."""
    outcome = generate(engine, REQUEST)
    if outcome.finished.cached_tokens:
        assert exact(outcome) == exact(generate(engine, without_speculation(REQUEST)))
    return outcome.finished.cached_tokens > 0


def each_architecture(quick):
    marks = {name: () if name == quick else pytest.mark.slow for name in ARCHITECTURES}
    return [pytest.param(name, marks=mark) for name, mark in marks.items()]


@pytest.mark.parametrize("architecture", each_architecture("llama"))
def test_each_option_misses_unless_it_is_shown_not_to_matter(tmp_path, load, architecture):
    path = write_tiny_model(tmp_path, architecture)
    first = load(path, cache="first")
    if not first.info.batch_invariant:
        pytest.skip(first.info.batch_invariant_reason)
    assert not hits(first)
    load.stop()
    for section in (RecipeOptions, SpeculativeConfig):
        for name, value in changes(section):
            if name == "static_shapes" and first.info.rollback in ("snapshot", "restore"):
                continue
            folder = shutil.copytree(tmp_path / "first", tmp_path / f"{name}-{hash(repr(value))}")
            argument = "options" if section is RecipeOptions else "speculation"
            engine = load(path, cache=folder.name, **{argument: {name: value}})
            neutral = name in NEUTRAL_OPTIONS | BATCH_OPTIONS or section is SpeculativeConfig
            assert hits(engine) == neutral, f"{name}: {value}"


@pytest.mark.parametrize("architecture", each_architecture("qwen3moe"))
def test_neutral_options_change_no_bit_with_the_stock_kernels_either(tmp_path, load, architecture):
    """Their results depend on a pass's rows, so the cold run too is sent twice."""
    path = write_tiny_model(tmp_path, architecture)
    stock = {"kernels": "stock", "batch_invariant": None, "flash_attn": True}
    generate(load(path, stock), REQUEST)
    for name, value in changes(RecipeOptions):
        if name in ("mmap", "mlock", "ctx_size", "parallel", "threads", *BATCH_OPTIONS):
            engine = load(path, stock | {name: value})
            saved = generate(engine, REQUEST)
            if name in BATCH_OPTIONS:
                assert not saved.finished.cached_tokens
                continue
            cold = replace(REQUEST, cache_salt=f"{name} {value}")
            generate(engine, cold)
            assert saved.finished.cached_by_tier["disk"]
            assert exact(saved) == exact(generate(engine, cold)), name


def test_an_adapter_and_its_scale_count(tmp_path, load):
    path, noise = write_tiny_model(tmp_path, "llama"), np.random.default_rng(0).standard_normal
    adapter = write_adapter(tmp_path / "adapter.gguf", noise((4, 64)), noise((64, 4)))
    found = [
        hits(load(path, lora=tuple(LoraAdapter(adapter, scale) for scale in scales)))
        for scales in ((), (0.1,), (0.2,), (0.1,))
    ]
    assert found == [False, False, False, True]


def test_another_device_counts_only_if_it_is_used(tmp_path, gpus, load):
    path, servers = write_tiny_model(tmp_path, "llama"), {"rpc_servers": gpus(4 << 30)}
    assert not hits(load(path))
    assert hits(load(path, servers))
    for cached in (0, len(REQUEST.prompt) - 1):
        engine = load(path, servers | {"device": None})
        assert generate(engine, REQUEST).finished.cached_tokens == cached


def long_rope(model):
    model.metadata |= {"context_length": 32768, "rope.scaling.original_context_length": 4096}
    model.metadata["rope.scaling.type"] = "longrope"
    factors = np.linspace(1, 40, HEAD_WIDTH // 2)
    model.add(rope_factors_short=np.ones_like(factors), rope_factors_long=factors)
    return model


@pytest.mark.parametrize("without", ["_probe", "_has_long_rope_factors"])
def test_long_rope_factors_count_by_name_and_by_the_probe(tmp_path, load, monkeypatch, without):
    path = long_rope(tiny_model("llama")).write(tmp_path / "model.gguf")
    monkeypatch.setattr(cache_identity, without, lambda *_: (b"", b""))
    found = [hits(load(path, {"ctx_size": size})) for size in (4096, 32768, 2048, 8192)]
    assert found == [False, False, True, True]


def test_the_probe_catches_what_no_option_shows(tmp_path, load, monkeypatch):
    path, native = write_tiny_model(tmp_path, "llama"), ContextSettings.native

    def with_another_base(settings):
        params = native(settings)
        params.rope_freq_base = 10100
        return params

    assert not hits(load(path))
    monkeypatch.setattr(ContextSettings, "native", with_another_base)
    assert not hits(load(path))


def write_tq2_0(folder):
    """Foredraft's kernels take over TQ2_0 weights only when they must be invariant."""
    model = tiny_model("llama")
    model.metadata["feed_forward_length"] = 256
    for layer in range(4):
        model.add(
            f"blk.{layer}.",
            ffn_gate=model.noise(256, 64),
            ffn_up=model.reading(256, 64),
            ffn_down=model.writing(64, 256),
        )
    path = folder / "model.gguf"
    quantize(model.write(folder / "f32.gguf", quantized=False), path, "TQ2_0", lambda *_: None)
    return path


def test_cells_of_the_stock_kernels_are_no_use_to_a_batch_invariant_run(tmp_path, load):
    path = write_tq2_0(tmp_path)
    generate(load(path, {"batch_invariant": None}), REQUEST)
    assert [hits(load(path)), hits(load(path))] == [False, True]


@pytest.mark.parametrize("pair", PAIRS)
def test_a_heads_state_comes_back_unless_the_head_would_compute_another(
    tmp_path, load, monkeypatch, pair
):
    path, head = PAIRS[pair].write(tmp_path)
    request = tiny_request(tiny_prompt(150), cache_prompt=True, max_tokens=4)

    def restored(**options):
        engine = load(path, options, {"spec_type": PAIRS[pair].kind}, draft_path=head)
        (feed,), states = engine.kv_cache.consumers, []
        restore = feed.restore
        feed.restore = lambda *arguments: states.append(restore(*arguments))
        return generate(engine, request).finished.cached_tokens > 0, bool(states)

    assert restored() == (False, False)
    assert restored(ctx_size=1024) == (True, True)
    monkeypatch.setattr(cache_identity.TrainedHead, "probe", lambda _: np.ones(1, np.uint8))
    # DeepSeek's cells cannot be stored apart from the head's state.
    assert restored() == (PAIRS[pair].architecture != "deepseek4", False)
