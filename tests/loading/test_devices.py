"""Which devices a recipe gets, and what is known of each kind."""

from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.llama.devices import Device, choose_devices, kind_of, list_devices, shared_bytes
from foredraft.llama.runner import LlamaRunner
from foredraft.loading import check
from foredraft.loading.fit.offload import OffloadConfig, draft_offload
from foredraft.platform import gpus as system
from tests.support.rpc import GIB
from tests.support.scripted_model import generate
from tests.support.tiny_engines import fixed, load_tiny, tiny_request, without_speculation
from tests.support.tiny_models import tiny_prompt, write_tiny_model

KINDS = {"CUDA0": "gpu", "CUDA1": "gpu", "Vulkan0": "igpu", "OPENVINO0": "npu", "CPU": "cpu"}


def stated(*names):
    return [Device(name, "", KINDS[name], 8 << 30, 8 << 30) for name in names]


@pytest.mark.parametrize(
    ("wanted", "present", "chosen"),
    [
        (None, KINDS, ["CUDA0", "CUDA1"]),
        (" Auto", ["Vulkan0", "CPU"], ["Vulkan0"]),
        (None, ["OPENVINO0", "CPU"], ["OPENVINO0"]),
        (None, ["CPU"], []),
        ("cuda1, Vulkan0,CUDA1", KINDS, ["CUDA1", "Vulkan0"]),
        ("NPU", KINDS, ["OPENVINO0"]),
        ("cpu", KINDS, []),
        ("none", KINDS, []),
    ],
)
def test_devices_are_chosen_by_name_or_kind(wanted, present, chosen):
    assert [device.name for device in choose_devices(wanted, stated(*present), "device")] == chosen


@pytest.mark.parametrize(
    ("ggml_type", "description", "forced", "kind"),
    [
        (1, "NVIDIA GeForce RTX 4090", "1", "gpu"),
        (3, "Accelerate", "", None),
        (1, "GGML_OPENVINO_DEVICE=NPU (selected) - Intel(R) AI Boost", "", "npu"),
        (2, "GGML_OPENVINO_DEVICE=NPU - Intel(R) AI Boost", "", None),
        (1, "GGML_OPENVINO_DEVICE=CPU (selected) - AMD EPYC", "0", "gpu"),
        (1, "GGML_OPENVINO_DEVICE=CPU (selected) - AMD EPYC", "1", "npu"),
    ],
)
def test_devices_with_static_graphs_are_npus(monkeypatch, ggml_type, description, forced, kind):
    monkeypatch.setenv("GGML_OPENVINO_FORCE_STATIC", forced)
    assert kind_of(ggml_type, description) == kind


def listed_twice(kind="gpu", pci_id="0000:01:00.0"):
    card = Device("CUDA0", "", kind, GIB, GIB, backend="CUDA", pci_id=pci_id)
    return [card, replace(card, name="Vulkan0", backend="Vulkan")]


@pytest.mark.parametrize("wanted", [None, "gpu", "CUDA0,gpu"])
def test_a_card_under_two_back_ends_is_used_once(wanted):
    cuda, vulkan = listed_twice()
    other = replace(vulkan, name="Vulkan1", pci_id="0000:02:00.0")
    assert choose_devices(wanted, [cuda, vulkan, other], "device") == [cuda, other]
    assert choose_devices("Vulkan0", [cuda, vulkan, other], "device") == [vulkan]


@pytest.mark.parametrize(("kind", "count"), [("igpu", 1), ("gpu", 2)])
def test_without_an_address_only_integrated_gpus_are_taken_for_one(kind, count):
    assert len(choose_devices(None, listed_twice(kind, ""), "device")) == count


def test_naming_one_card_in_two_ways_is_refused():
    present = listed_twice()
    with pytest.raises(ModelLoadError, match="as CUDA0 and as Vulkan0"):
        choose_devices("CUDA0,Vulkan0", present, "device")
    recipe = SimpleNamespace(speculative_config=SpeculativeConfig(draft_device="Vulkan0"))
    with pytest.raises(ModelLoadError, match="draft_device would use one card twice"):
        draft_offload(recipe, present, OffloadConfig((present[0],), None))


def test_rpc_servers_join_an_integrated_gpu():
    present = [Device("RPC0", "", "gpu", GIB, GIB, backend="RPC"), *stated("Vulkan0", "CPU")]
    assert choose_devices(None, present, "device") == present[:2]


@pytest.mark.parametrize(
    ("kind", "backend", "description", "pci_id", "shared_gib"),
    [
        ("gpu", "CUDA", "NVIDIA GeForce RTX 4090", "0000:c1:00.0", 0),
        ("gpu", "MTL", "Apple M4 Max", "", 3),
        ("gpu", "MTL", "AMD Radeon Pro 5500M", "", 0),
        ("igpu", "Vulkan", "Intel(R) Arc(TM) Graphics", "0000:00:02.0", 3),
        ("igpu", "Vulkan", "Radeon 8060S Graphics", "0000:c1:00.0", 2),
    ],
)
def test_what_a_device_shares_with_the_host_leaves_out_its_own_memory(
    tmp_path, monkeypatch, kind, backend, description, pci_id, shared_gib
):
    (folder := tmp_path / "0000:c1:00.0").mkdir()
    (folder / "mem_info_vram_total").write_text(f"{2 * GIB}\n")
    (folder / "mem_info_vram_used").write_text(f"{GIB}\n")
    monkeypatch.setattr(system, "_PCI", tmp_path)
    device = Device("GPU", description, kind, 3 * GIB, psutil.virtual_memory().total, 0, backend)
    assert shared_bytes(device, pci_id) == shared_gib * GIB


@pytest.mark.parametrize(
    ("stated_as", "expected"),
    [
        ({"backend": "CUDA"}, (True, True, True)),
        ({"backend": "ROCm"}, (False, True, True)),
        ({"backend": "MTL", "shared_bytes": 2 * GIB}, (True, False, False)),
        ({"backend": "Vulkan"}, (False, False, False)),
    ],
)
def test_the_runner_is_told_what_its_back_end_can_do(
    gpus, tmp_path, monkeypatch, stated_as, expected
):
    gpu, *rest = list_devices(gpus(2 * GIB))
    monkeypatch.setattr(check, "list_devices", lambda _: [replace(gpu, **stated_as), *rest])
    limits = load_tiny(write_tiny_model(tmp_path, "llama")).kv_cache.limits
    assert (limits.idle_cells_are_free, limits.captures_graphs, limits.candidates > 0) == expected


@pytest.fixture
def load(gpus, tmp_path, monkeypatch):
    """Loads a model and a draft where RPC1 calls itself an NPU, which reports no memory."""

    def with_an_npu(servers):
        gpu, npu, *rest = list_devices(servers)
        return [gpu, replace(npu, kind="npu", free_bytes=0, total_bytes=0), *rest]

    monkeypatch.setattr(check, "list_devices", with_an_npu)
    main, draft = (write_tiny_model(tmp_path, "llama", seed) for seed in (0, 1))
    servers = gpus(2 * GIB, 2 * GIB)
    return lambda device, **config: load_tiny(
        main, draft, config, device=device, rpc_servers=servers
    )


@pytest.mark.parametrize(("device", "draft_device"), [("npu", "cpu"), ("RPC0", "npu")])
def test_only_the_model_on_an_npu_gets_static_shapes(load, monkeypatch, device, draft_device):
    widths, decode = {}, LlamaRunner.decode

    def watched(runner, entries):
        widths.setdefault(runner, set()).add(sum(entry.rows for entry in entries))
        return decode(runner, entries)

    monkeypatch.setattr(LlamaRunner, "decode", watched)
    engine = load(device, draft_device=draft_device)
    request = tiny_request(tiny_prompt(80), fixed("draft-simple"))
    outcome = generate(engine, request)
    assert outcome.ids == generate(engine, without_speculation(request)).ids
    assert outcome.drafted.accepted_tokens > 0
    static = {runner.model.path.stem: seen <= {1, 32} for runner, seen in widths.items()}
    assert static == {"tiny-llama-0": device == "npu", "tiny-llama-1": draft_device == "npu"}


def test_devices_that_are_missing_fail_the_load_by_key(load):
    with pytest.raises(ModelLoadError, match=r"draft_device names 'CUDA7'.*RPC0, RPC1"):
        load("RPC0", draft_device="CUDA7")
