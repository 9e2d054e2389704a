"""Tiny models on this machine's own GPU, against the CPU. `make gpu-check` runs these."""

import pytest

from foredraft.llama.devices import list_devices
from tests.heads.pairs import PAIRS
from tests.support.scripted_model import generate
from tests.support.tiny_engines import (
    OFF,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import ARCHITECTURES, tiny_model, tiny_prompt


@pytest.fixture(scope="module")
def gpu():
    names = [device.name for device in list_devices() if device.kind in ("gpu", "igpu")]
    return names[0] if names else pytest.skip("llama.cpp finds no GPU")


@pytest.fixture
def load(gpu, gpus):
    """`gpus` frees the models, which a card would otherwise fill up with."""
    return lambda *given, device=gpu, **options: load_tiny(
        *given, device=device, batch_invariant=None, **options
    )


def write_model(folder, architecture):
    """Not quantized, so that each device's rounding leaves the likeliest token the same."""
    return tiny_model(architecture).write(folder / "model.gguf", quantized=False)


def request(speculation=OFF, seed=0, **fields):
    return tiny_request(tiny_prompt(60, seed), speculation, max_tokens=16, **fields)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_says_what_the_cpu_says_with_drafts_and_without(load, gpu, tmp_path, architecture):
    path = write_model(tmp_path, architecture)
    engine, expected = load(path), generate(load(path, device="cpu"), request()).ids
    assert (engine.info.device, engine.info.degraded) == (gpu, ())
    assert generate(engine, request()).ids == expected
    assert generate(engine, request(fixed("suffix"), top_logprobs=None)).ids == expected


@pytest.mark.parametrize("placed", [{"cpu_moe_layers": "all"}, {"gpu_layers": 2}])
def test_requests_that_share_a_split_model_say_what_each_says_on_the_cpu(load, tmp_path, placed):
    path = write_model(tmp_path, "qwen3moe")
    engine, on_cpu = load(path, **placed), load(path, device="cpu")
    together = run_together(engine, [request(fixed("suffix"), seed) for seed in range(3)])
    assert [each.ids for each in together] == [
        generate(on_cpu, request(seed=seed)).ids for seed in range(3)
    ]


@pytest.mark.parametrize("name", PAIRS)
def test_each_head_drafts_and_changes_no_token(load, tmp_path, name):
    engine = load(*PAIRS[name].write(tmp_path, quantized=False))
    asked = request(fixed(PAIRS[name].kind))
    drafted = generate(engine, asked)
    assert drafted.drafted.accepted_tokens > 0
    assert drafted.ids == generate(engine, without_speculation(asked)).ids


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_conversation_comes_back_from_the_hosts_memory(load, tmp_path, architecture):
    engine = load(write_model(tmp_path, architecture))
    first = generate(engine, asked := request(cache_prompt=True))
    assert engine.prefix_cache.make_room(engine.kv_cache.limits.cells)
    prompt = [*asked.prompt, *first.ids, *tiny_prompt(5, 1)]
    following = tiny_request(prompt, OFF, max_tokens=8, cache_prompt=True)
    resumed = generate(engine, following)
    assert resumed.finished.cached_tokens >= len(asked.prompt)
    assert resumed.ids == generate(engine, without_speculation(following)).ids
