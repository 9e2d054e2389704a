"""Which model goes where. The devices are stated, and every model really loads onto the CPU."""

import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.devices import Device, choose_devices, kind_of
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading import draft_loader, placement
from foredraft.loading import engine as loading
from tests.support.scripted_model import generate
from tests.support.tiny_engines import exact, fixed, load_tiny, tiny_request, without_speculation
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


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a model and a draft, and returns the engine and the devices that each asked for."""
    asked = []

    def on_the_cpu(path, devices, _gpu_layers, **keywords):
        asked.append([device.name for device in devices])
        return LlamaModel(path, **keywords)

    monkeypatch.setattr(placement, "LlamaModel", on_the_cpu)
    for module in (loading, draft_loader):
        monkeypatch.setattr(module, "list_devices", lambda: stated(*KINDS))
    main, draft = (write_tiny_model(tmp_path, "llama", seed) for seed in (0, 1))
    return lambda device, **config: (load_tiny(main, draft, config, device=device), asked)


@pytest.mark.parametrize(
    ("device", "config", "expected"),
    [
        ("CUDA0", {}, [["CUDA0"], ["CUDA0"]]),
        ("CUDA0", {"draft_device": "CUDA1"}, [["CUDA0"], ["CUDA1"]]),
        (None, {"draft_device": "cpu"}, [["CUDA0", "CUDA1"], []]),
        ("CUDA1", {"draft_gpu_layers": 0}, [["CUDA1"], []]),
        ("cpu", {"draft_device": "igpu"}, [[], ["Vulkan0"]]),
    ],
)
def test_main_and_draft_models_take_their_own_devices(load, device, config, expected):
    engine, asked = load(device, **config)
    assert asked == expected
    assert engine.info.device == (",".join(expected[0]) or "CPU")


@pytest.mark.parametrize(("device", "draft_device"), [("npu", "cpu"), ("CUDA0", "npu")])
def test_only_the_model_on_an_npu_gets_static_shapes(load, monkeypatch, device, draft_device):
    widths, decode = {}, LlamaRunner.decode

    def watched(runner, entries):
        widths.setdefault(runner, set()).add(sum(entry.rows for entry in entries))
        return decode(runner, entries)

    monkeypatch.setattr(LlamaRunner, "decode", watched)
    engine, _ = load(device, draft_device=draft_device)
    request = tiny_request(tiny_prompt(80), fixed("draft-simple"))
    outcome = generate(engine, request)
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))
    assert outcome.drafted.accepted_tokens > 0
    static = {runner.model.path.stem: seen <= {1, 32} for runner, seen in widths.items()}
    assert static == {"tiny-llama-0": device == "npu", "tiny-llama-1": draft_device == "npu"}


def test_devices_that_are_missing_fail_the_load_by_key(load):
    with pytest.raises(ModelLoadError, match=r"draft_device names 'CUDA7'.*CUDA0, CUDA1"):
        load("CUDA0", draft_device="CUDA7")
