"""Real loads onto ggml's RPC devices, which llama.cpp treats as it does any GPU."""

import ctypes
import socket
import threading

import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama import devices, kernels, library
from foredraft.llama.devices import list_devices
from foredraft.llama.runner import LlamaRunner
from tests.heads.pairs import PAIRS
from tests.support.memory_account import about, exact_breakdown
from tests.support.rpc import GIB
from tests.support.scripted_model import generate
from tests.support.tiny_engines import OFF, fixed, load_tiny, tiny_request, without_speculation
from tests.support.tiny_models import LAYERS, tiny_model, tiny_prompt

MIB = 1 << 20


def write_model(folder, architecture, seed=0):
    """Not quantized, so that each device's rounding leaves the likeliest token the same."""
    return tiny_model(architecture, seed).write(folder / f"{seed}.gguf", quantized=False)


@pytest.fixture
def load(gpus, runners):
    """Loads onto GPUs of these sizes, and checks llama.cpp's buffers against the plan."""

    def load(memories, *arguments, **options):
        servers = gpus(*memories)
        engine = load_tiny(*arguments, rpc_servers=servers, **{"batch_invariant": None} | options)
        present = list_devices(servers)[: len(servers)]
        planned = {use.name: use for use in engine.info.placement.devices}
        target, *drafts = (exact_breakdown(runner, present) for runner in runners)
        for name in (device.name for device in present):
            if name not in planned:
                assert not any(each[name].total for each in (target, *drafts))
                continue
            use = planned[name]
            assert target[name].weights == about(use.weight_bytes + use.expert_bytes)
            assert target[name].cache == about(use.cache_bytes)
            assert target[name].compute <= use.compute_bytes + MIB
            if drafts:
                shared = target[name].weights if runners[1].model is runners[0].model else 0
                held = drafts[0][name].weights - shared + drafts[0][name].cache
                assert held <= use.draft_bytes
                assert drafts[0][name].total - shared <= use.draft_bytes + MIB
                assert bool(held) <= (name in engine.info.placement.draft_device)
        return engine

    return load


def by_device(engine, field):
    return {use.name: getattr(use, field) for use in engine.info.placement.devices}


def words(engine, speculation=OFF, **fields):
    return generate(engine, tiny_request(tiny_prompt(60), speculation, **fields))


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "qwen35", "gemma3"])
def test_a_model_that_fits_goes_whole_to_the_gpu_and_says_the_same(load, tmp_path, architecture):
    path = write_model(tmp_path, architecture)
    engine = load([2 * GIB], path)
    assert by_device(engine, "layers") == {"RPC0": LAYERS + 1, "CPU": 0}
    assert (engine.info.device, engine.info.degraded) == ("RPC0", ())
    assert not engine.info.batch_invariant
    assert "RPC0" in engine.info.batch_invariant_reason
    drafted = words(engine, fixed("suffix"), max_tokens=16)
    assert drafted.drafted.accepted_tokens > 0
    assert drafted.ids == words(load_tiny(path), max_tokens=16).ids


def test_granites_experts_spill_to_the_cpus_kernels_and_it_still_answers(load, moe_model):
    engine = load([GIB + 512 * MIB], moe_model, ctx_size=1024, ubatch_size=64)
    placed = engine.info.placement
    assert placed.gpu_layers == placed.layers
    assert 0 < placed.cpu_moe_layers < placed.moe_layers == 24
    assert by_device(engine, "cache_bytes")["CPU"] == 0
    assert placed.devices[0].used_bytes <= 512 * MIB
    assert f"experts of {placed.cpu_moe_layers} of 24 layers" in " ".join(engine.info.degraded)
    assert engine.info.kernels == kernels.activate().name
    vocabulary = engine.kv_cache.runner.model.vocabulary
    prompt = vocabulary.encode("The capital of Italy is Rome. The capital of France is")
    assert "Paris" in generate(engine, tiny_request(prompt, max_tokens=4)).text


def test_two_gpus_share_a_model_that_neither_holds(load, tmp_path):
    path = write_model(tmp_path, "llama")
    # The cache is 8 MiB a layer, and buffers for pipelining would not fit.
    engine = load([24 * MIB, 26 * MIB], path, ctx_size=32768, ubatch_size=32, gpu_margin_mb=0)
    assert engine.info.device == "RPC0,RPC1"
    assert by_device(engine, "cache_bytes") == {"RPC0": 16 * MIB, "RPC1": 16 * MIB, "CPU": 0}
    assert words(engine, max_tokens=16).ids == words(load_tiny(path), max_tokens=16).ids


@pytest.mark.parametrize(
    ("options", "layers", "experts"),
    [
        ({"tensor_split": [1, 4]}, [1, 4, 0], [1, 3, 0]),
        ({"tensor_split": [1, 1], "gpu_layers": 4}, [2, 2, 1], [2, 1, 1]),
        ({"split_mode": "none", "main_gpu": 1}, [0, 5, 0], [0, 4, 0]),
        ({"device": "rpc0", "gpu_layers": 99, "cpu_moe_layers": 3}, [5, 0, 0], [1, 0, 3]),
        ({"device": "rpc0", "cpu_moe_layers": "all"}, [5, 0, 0], [0, 0, 4]),
        (
            {"tensor_split": [1], "tensor_overrides": [r"blk\.0\..*exps=CPU", "exps=RPC1"]},
            [5, 0, 0],
            [0, 3, 1],
        ),
    ],
)
def test_llama_cpps_options_put_tensors_where_they_say(load, tmp_path, options, layers, experts):
    path, names = write_model(tmp_path, "qwen3moe"), ("RPC0", "RPC1", "CPU")
    engine = load([2 * GIB] * 2, path, **options)
    found = by_device(engine, "expert_bytes")
    assert [by_device(engine, "layers").get(name, 0) for name in names] == layers
    assert [found.get(name, 0) * LAYERS / sum(found.values()) for name in names] == experts
    assert engine.info.degraded == ()
    assert words(engine, max_tokens=8).ids == words(load_tiny(path), max_tokens=8).ids


@pytest.mark.parametrize(
    ("device", "config", "expected"),
    [
        ("RPC0", {}, ("RPC0", "RPC0")),
        ("RPC0", {"draft_device": "RPC1"}, ("RPC0", "RPC1")),
        (None, {"draft_device": "cpu"}, ("RPC0,RPC1", "CPU")),
        ("RPC1", {"draft_gpu_layers": 0}, ("RPC1", "CPU")),
        ("cpu", {"draft_device": "RPC1"}, ("CPU", "RPC1")),
    ],
)
def test_main_and_draft_models_take_their_own_devices(load, tmp_path, device, config, expected):
    main, draft = (write_model(tmp_path, "llama", seed) for seed in (0, 1))
    engine = load([2 * GIB] * 2, main, draft, config, device=device)
    assert (engine.info.device, engine.info.placement.draft_device) == expected
    drafted = words(engine, fixed("draft-simple"), max_tokens=16)
    assert drafted.drafted.accepted_tokens > 0
    assert drafted.ids == words(engine, max_tokens=16).ids


@pytest.mark.parametrize(
    ("name", "draft_device"),
    [
        *((name, None) for name in PAIRS),
        ("eagle3-llama", "RPC1"),
        ("dflash-llama", "cpu"),
        ("dspark-deepseek4", "RPC1"),
        ("mtp-beside-gemma4", "RPC1"),
    ],
)
def test_each_head_drafts_on_a_gpu(load, tmp_path, name, draft_device):
    pair = PAIRS[name]
    main, head = pair.write(tmp_path, quantized=False)
    memories = [2 * GIB] * (1 + (draft_device == "RPC1"))
    engine = load(memories, main, head, {"draft_device": draft_device}, device="RPC0")
    placed = engine.info.placement
    # With MTP layers in the file too, layer 0 is there.
    assert by_device(engine, "layers")["CPU"] == by_device(engine, "cache_bytes")["CPU"] == 0
    assert placed.draft_device == (draft_device or "RPC0").upper()
    request = tiny_request(tiny_prompt(60), fixed(pair.kind), max_tokens=24)
    drafted = generate(engine, request)
    assert drafted.drafted.accepted_tokens > 0
    assert drafted.ids == generate(engine, without_speculation(request)).ids


def test_a_cache_that_the_head_shares_is_counted_once(load, runners, tmp_path):
    main, head = PAIRS["mtp-beside-gemma4"].write(tmp_path)
    engine = load([2 * GIB], main, head, ctx_size=65536)
    assert by_device(engine, "cache_bytes")["RPC0"] > 16 * MIB
    assert not any(use.cache for use in exact_breakdown(runners[1], ()).values())


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_conversation_comes_back_from_the_hosts_cache_to_two_gpus(
    load, tmp_path, monkeypatch, architecture
):
    path = write_model(tmp_path, architecture)
    engine = load([2 * GIB] * 2, path, tensor_split=[1, 1], ctx_size=512, parallel=1)
    first = generate(engine, tiny_request(tiny_prompt(300), OFF, max_tokens=8, cache_prompt=True))
    generate(engine, tiny_request(tiny_prompt(400, 1), OFF, max_tokens=8, cache_prompt=True))
    longer = (*tiny_prompt(300), *first.ids, *tiny_prompt(20, 2))
    request = tiny_request(longer, OFF, max_tokens=16, cache_prompt=True)
    restores, restore = [], LlamaRunner.restore
    monkeypatch.setattr(
        LlamaRunner, "restore", lambda *a, **k: restores.append(k) or restore(*a, **k)
    )
    restored = generate(engine, request)
    assert {"partial": False} in restores
    assert restored.finished.cached_tokens >= 300
    assert restored.ids == generate(engine, without_speculation(request)).ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_overrides": ["exps=CUDA0"]}, "names 'CUDA0'.*RPC0, CPU"),
        ({"tensor_overrides": ["(exps=CPU"]}, "no regular expression"),
        ({"split_mode": "none", "main_gpu": 1}, "main_gpu is 1.*RPC0"),
        ({"split_mode": "row"}, "does not support split buffers"),
        ({"ctx_size": 1 << 22, "gpu_layers": 99}, "Too little memory on RPC0.*2.0 GiB is free"),
    ],
)
def test_a_placement_that_cannot_be_names_its_cause(load, tmp_path, options, message):
    with pytest.raises(ModelLoadError, match=message):
        load([2 * GIB], write_model(tmp_path, "llama"), **options)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)
def all_but_flash_attention(_device, node):
    return library.ggml("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)(node) != b"FLASH_ATTN_EXT"


@pytest.mark.parametrize(("asked", "note"), [(None, "it is off"), (True, "the CPU computes it")])
def test_a_gpu_without_flash_attention_is_noticed(gpus, tmp_path, asked, note):
    servers = gpus(2 * GIB)
    # A device begins with its functions, of which supports_op is the tenth.
    functions = (ctypes.c_void_p * 10).from_address(list_devices(servers)[0].handle)
    functions[9] = ctypes.cast(all_but_flash_attention, ctypes.c_void_p)
    options = {"rpc_servers": servers, "flash_attn": asked, "batch_invariant": None}
    info = load_tiny(write_model(tmp_path, "llama"), **options).info
    assert info.flash_attn == info.placement.flash_attn == bool(asked)
    assert note in info.degraded[0]


def test_a_server_that_is_gone_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ModelLoadError, match=f"Cannot use the RPC server {server}"):
            load_tiny(write_model(tmp_path, "llama"), rpc_servers=[server])


def test_a_server_that_has_another_client_is_not_waited_for_or_asked_later(gpus, monkeypatch):
    (server,) = gpus(GIB)
    host, port = server.split(":")
    threads, asked = set(threading.enumerate()), []
    describe = devices._describe
    monkeypatch.setattr(devices, "_describe", lambda each: asked.append(each) or describe(each))
    with socket.create_connection((host, port)), monkeypatch.context() as patch:
        patch.setattr(devices, "_CONNECT_SECONDS", 0.2)
        with pytest.raises(ModelLoadError, match="one client at a time"):
            list_devices([server])
        (waiting,) = set(threading.enumerate()) - threads
    waiting.join()
    assert not asked
    assert list_devices([server])[0].free_bytes == GIB
