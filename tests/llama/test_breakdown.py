import pytest

from foredraft.llama.breakdown import HOST, memory_breakdown
from foredraft.llama.devices import list_devices
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import ContextSettings, LlamaRunner
from foredraft.llama.split import Split, layer_devices
from tests.support.rpc import GIB, rpc_servers
from tests.support.tiny_models import HEAD_WIDTH, LAYERS, write_tiny_model

CELLS = 512
# Keys and values of one head, at 2 bytes each.
LAYER_CACHE = CELLS * 2 * HEAD_WIDTH * 2


@pytest.fixture(scope="module")
def devices():
    with rpc_servers(2 * GIB, 3 * GIB) as servers:
        yield list_devices(servers)[:2]


def breakdown(path, devices, gpu_layers, shares, dry_run):
    model = LlamaModel(path, devices, gpu_layers, split=Split(shares), dry_run=dry_run)
    runner = LlamaRunner(model, ContextSettings(cells=CELLS, slots=1))
    try:
        return memory_breakdown(runner.native, devices)
    finally:
        runner.close()
        model.close()


def test_each_rpc_server_is_a_gpu_with_its_own_memory(devices):
    assert [(d.name, d.kind, d.free_bytes, d.shared_bytes) for d in devices] == [
        ("RPC0", "gpu", 2 * GIB, 0),
        ("RPC1", "gpu", 3 * GIB, 0),
    ]


@pytest.mark.parametrize(
    ("gpu_layers", "shares"), [(5, (1, 1)), (99, (3, 2)), (4, (1, 3)), (3, (0.7, 0.1)), (2, (0, 1))]
)
def test_a_dry_run_reports_what_a_real_load_takes_on_each_device(
    devices, tmp_path, gpu_layers, shares
):
    path = write_tiny_model(tmp_path, "llama")
    dry, real = (breakdown(path, devices, gpu_layers, shares, dry) for dry in (True, False))
    homes = layer_devices(LAYERS + 1, gpu_layers, shares)[:LAYERS]
    for index, name in ((0, "RPC0"), (1, "RPC1"), (None, HOST)):
        assert dry[name].cache == real[name].cache == homes.count(index) * LAYER_CACHE
    for name in ("RPC0", "RPC1"):
        assert dry[name].weights == real[name].weights
        assert dry[name].compute >= real[name].compute
