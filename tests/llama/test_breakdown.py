"""Compares the breakdown with llama.cpp's own."""

from contextlib import ExitStack, closing
from dataclasses import replace

import llama_cpp
import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import read_header
from foredraft.contracts.pooling import PoolerLimits
from foredraft.llama import kernels, library
from foredraft.llama.breakdown import HOST, memory_breakdown
from foredraft.llama.devices import list_devices
from foredraft.llama.heads.runner import HeadRunner
from foredraft.llama.model import LlamaModel
from foredraft.llama.pooler import LlamaPooler
from foredraft.llama.runner import ContextSettings, LlamaRunner
from foredraft.llama.split import Override, Split, layer_devices
from tests.heads.pairs import PAIRS
from tests.support.memory_account import about, exact_breakdown
from tests.support.real_shapes import SHAPES
from tests.support.rpc import GIB, rpc_servers
from tests.support.tiny_bert import write_tiny_bert
from tests.support.tiny_engines import load_tiny
from tests.support.tiny_models import (
    ARCHITECTURES,
    HEAD_WIDTH,
    LAYERS,
    WIDTH,
    tiny_model,
    write_tiny_model,
)

CELLS = 512
SETTINGS = ContextSettings(cells=CELLS, slots=2, snapshots=2)
# Keys and values of one head, at 2 bytes each.
LAYER_CACHE = CELLS * 2 * HEAD_WIDTH * 2


@pytest.fixture(scope="module")
def devices():
    with rpc_servers(2 * GIB, 3 * GIB) as servers:
        yield list_devices(servers)[:2]


def compare(context, devices):
    exact = exact_breakdown(context, devices)
    # The kernels leave gaps within each tensor that they repack.
    tensors = len(read_header(context.model.path).tensors)
    padding = 4096 * tensors if kernels.active_library() else 0
    for name, usage in memory_breakdown(context, devices).items():
        assert usage.weights == about(exact[name].weights, padding * (name == HOST)), name
        assert usage.cache == about(exact[name].cache), name
        assert usage.compute == about(exact[name].compute), name


@pytest.fixture
def opened():
    library.initialize()
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


def test_each_rpc_server_is_a_gpu_with_its_own_memory(devices):
    assert [(d.name, d.kind, d.free_bytes, d.shared_bytes) for d in devices] == [
        ("RPC0", "gpu", 2 * GIB, 0),
        ("RPC1", "gpu", 3 * GIB, 0),
    ]


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize(
    ("gpu_layers", "shares"), [(5, (1, 1)), (99, (3, 2)), (4, (1, 3)), (3, (0.7, 0.1)), (2, (0, 1))]
)
def test_each_layer_goes_to_the_device_that_the_planner_expects(
    devices, opened, tmp_path, gpu_layers, shares, dry_run
):
    path = write_tiny_model(tmp_path, "llama")
    model = opened(LlamaModel(path, devices, gpu_layers, split=Split(shares), dry_run=dry_run))
    compare(runner := opened(LlamaRunner(model, SETTINGS)), devices)
    usage = memory_breakdown(runner, devices)
    homes = layer_devices(LAYERS + 1, gpu_layers, shares)[:LAYERS]
    for index, name in ((0, "RPC0"), (1, "RPC1"), (None, HOST)):
        # On the CPU, the kernels keep a little beside the cells.
        spare = 0.03 if name == HOST and kernels.active_library() else 0
        assert usage[name].cache == pytest.approx(homes.count(index) * LAYER_CACHE, rel=spare)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gemma4", "mimo2"])
def test_a_real_load_takes_what_llama_cpp_says(devices, opened, tmp_path, architecture):
    model = opened(LlamaModel(write_tiny_model(tmp_path, architecture), devices, 4))
    compare(opened(LlamaRunner(model, SETTINGS)), devices)


def test_a_tensor_counts_where_an_override_puts_it(devices, opened, tmp_path):
    overrides = Override(r"blk\.[01]\.ffn_"), Override(r"blk\.[23]\.ffn_", devices[0])
    split = Split((0, 1), overrides=overrides)
    model = opened(LlamaModel(write_tiny_model(tmp_path, "llama"), devices, 99, split=split))
    compare(opened(LlamaRunner(model, SETTINGS)), devices)


@pytest.mark.parametrize("flash_attn", [True, False])
def test_a_layer_with_more_kv_heads_takes_more_of_the_cache(devices, opened, tmp_path, flash_attn):
    file = replace(tiny_model("llama"), architecture="deci")
    file.metadata["attention.head_count_kv"] = [2, 1, 1, 1]
    file.add("blk.0.", attn_k=file.noise(2 * HEAD_WIDTH, WIDTH))
    file.add("blk.0.", attn_v=file.noise(2 * HEAD_WIDTH, WIDTH))
    model = opened(LlamaModel(file.write(tmp_path / "model.gguf"), devices, 3, dry_run=True))
    settings = replace(SETTINGS, cells=32768, flash_attn=flash_attn)
    compare(opened(LlamaRunner(model, settings)), devices)


@pytest.mark.parametrize("load_mtp", [True, False])
@pytest.mark.parametrize("pair", [name for name in PAIRS if name.startswith("mtp-in")])
def test_mtp_layers_count_only_when_loaded(devices, opened, tmp_path, pair, load_mtp):
    path, _ = PAIRS[pair].write(tmp_path, quantized=False)
    model = opened(LlamaModel(path, devices, 4, load_mtp=load_mtp, dry_run=True))
    compare(opened(LlamaRunner(model, SETTINGS)), devices)


def test_an_encoder_has_no_cache(devices, opened, tmp_path):
    write_tiny_bert(path := tmp_path / "bert.gguf")
    model = opened(LlamaModel(path, devices, 99, dry_run=True))
    compare(pooler := LlamaPooler(model, "mean", PoolerLimits(64, 64, 2), 1, None), devices)
    llama_cpp.llama_free(pooler.native)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in SHAPES if "smollm2-1.7b-" not in name])
def test_a_dry_run_of_a_full_size_model_is_what_llama_cpp_says(devices, tmp_path, recipe):
    path = SHAPES[recipe][0].write(tmp_path / "model.gguf")
    experts = Override(r"blk\.1?\d\.ffn_.*_exps"), Override(r"blk\.2\d\.ffn_.*_exps", devices[0])
    long = replace(SETTINGS, cells=32768)
    quantized = replace(long, cache_type_k="q8_0", cache_type_v="q8_0")
    for gpu_layers, overrides, settings in (
        (0, (), long),
        (17, (), quantized),
        (99, experts, long),
    ):
        split = Split((2, 1), overrides=overrides)
        with (
            closing(LlamaModel(path, devices, gpu_layers, split=split, dry_run=True)) as model,
            closing(LlamaRunner(model, settings)) as runner,
        ):
            compare(runner, devices)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("ours", [False, True])
def test_tied_embeddings_count_twice_only_where_they_are_copied(opened, tmp_path, ours, paged):
    if ours and not kernels.activate(invariant=True).active:
        pytest.skip("the kernels do not run here")
    if not ours and kernels.active_library():
        pytest.skip("an earlier test installed the kernels")
    path = SHAPES["smollm2-135m"][0].write(tmp_path / "model.gguf")
    compare(opened(LlamaRunner(opened(LlamaModel(path, paged=paged, dry_run=True)), SETTINGS)), ())


@pytest.mark.parametrize("name", PAIRS)
def test_each_context_of_a_head_and_its_target_is_what_llama_cpp_says(tmp_path, monkeypatch, name):
    create, compared = LlamaRunner.__init__, set()

    def create_and_compare(runner, *arguments):
        create(runner, *arguments)
        compare(runner, ())
        compared.add(type(runner))

    monkeypatch.setattr(LlamaRunner, "__init__", create_and_compare)
    load_tiny(*PAIRS[name].write(tmp_path), batch_invariant=None)
    assert HeadRunner in compared


def test_a_log_that_cannot_be_read_is_an_error_and_not_a_size_of_zero(opened, tmp_path):
    model = opened(LlamaModel(write_tiny_model(tmp_path, "llama"), dry_run=True))
    model.log.clear()
    with pytest.raises(ModelLoadError, match="llama-cpp-python"):
        memory_breakdown(opened(LlamaRunner(model, SETTINGS)), ())
