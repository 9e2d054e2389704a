import llama_cpp
import pytest

from foredraft.llama import kernels
from foredraft.llama.kernels import build, native, self_check


@pytest.fixture
def installs(monkeypatch, library):
    """Lets `activate` run afresh on the tests' copy, and records what it would install."""
    calls = []
    monkeypatch.setattr(kernels, "_installed", None)
    monkeypatch.setattr(build, "LIBRARY", library.path)
    monkeypatch.setattr(native.Library, "install", lambda _, ours: calls.append(ours))
    monkeypatch.setattr(self_check, "measure_speedup", lambda _: 2.0)
    monkeypatch.delenv(kernels.VARIANT_VARIABLE, raising=False)
    return calls


def assert_stock(installs, reason):
    status = kernels.activate()
    assert (status.active, status.name, installs) == (False, "stock", [])
    assert reason in status.reason
    params = llama_cpp.llama_model_default_params()
    before = bytes(params)
    kernels.prepare_model_params(params)
    assert bytes(params) == before
    assert not kernels.is_batch_invariant()


def test_the_fastest_variant_is_installed_once(installs, library):
    expected = kernels.KernelStatus(True, library.variants()[0], None)
    assert kernels.activate() == kernels.activate(invariant=True) == expected
    assert installs == [True]


def test_a_variant_can_be_forced(installs, variant, monkeypatch):
    monkeypatch.setenv(kernels.VARIANT_VARIABLE, variant)
    assert kernels.activate().name == variant


@pytest.mark.parametrize(
    ("asked", "used"), [("AUTO", "NONE"), ("MMAP", "NONE"), ("MMAP_MLOCK", "MLOCK")]
)
def test_the_file_is_not_mapped_beside_the_repacked_weights(installs, asked, used):
    kernels.activate()
    params = llama_cpp.llama_model_default_params()
    params.load_mode = getattr(llama_cpp, f"LLAMA_LOAD_MODE_{asked}")
    kernels.prepare_model_params(params)
    assert params.load_mode == getattr(llama_cpp, f"LLAMA_LOAD_MODE_{used}")


def test_slower_kernels_run_only_for_invariance(installs, monkeypatch):
    monkeypatch.setattr(self_check, "measure_speedup", lambda _: 0.8)
    assert_stock(installs, "not faster on this CPU: 0.80")
    assert kernels.activate(invariant=True).active


def test_the_speed_trial_gives_a_ratio(device):
    assert 0 < self_check.measure_speedup(device) < float("inf")


def test_wrong_results_fail_the_self_check(installs, monkeypatch):
    evaluate, stock = self_check.Graph.evaluate, self_check.stock_device()
    monkeypatch.setattr(
        self_check.Graph,
        "evaluate",
        lambda graph, tensor: evaluate(graph, tensor) * (1 if graph._device == stock else 1.1),
    )
    assert_stock(installs, "the self-check failed on Q4_0 matmuls")


def test_a_missing_library_leaves_stock(installs, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "LIBRARY", tmp_path / "absent.so")
    assert_stock(installs, "not built")


def test_a_damaged_library_leaves_stock(installs, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "LIBRARY", tmp_path / "damaged.so")
    build.LIBRARY.write_text("not a library")
    assert_stock(installs, "cannot be loaded")


def test_other_bindings_are_refused(installs, monkeypatch):
    monkeypatch.setattr(llama_cpp, "__version__", "0.4.0")
    assert_stock(installs, "not 0.4.0")


def test_another_ggml_is_refused(installs, monkeypatch):
    monkeypatch.setattr(native, "ggml_version", lambda: "1.1.0")
    assert_stock(installs, "not 1.1.0")


def test_another_processor_leaves_stock(installs, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    assert_stock(installs, "this machine is riscv64")


def test_a_misspelt_variant_is_named(installs, monkeypatch):
    monkeypatch.setenv(kernels.VARIANT_VARIABLE, "avx3")
    assert_stock(installs, "FOREDRAFT_KERNEL_VARIANT is 'avx3'")
