import json

import pytest
import typer
from typer.testing import CliRunner

from foredraft.children import child
from foredraft.cli.doctor import advise, doctor


def run(*arguments):
    app = typer.Typer()
    app.command()(doctor)
    return CliRunner().invoke(app, list(arguments))


def test_it_names_the_back_end_and_why_the_kernels_are_off(monkeypatch):
    monkeypatch.setenv("FOREDRAFT_KERNEL_VARIANT", "abacus")
    result = run()
    assert result.exit_code == 0
    for words in ("llama-cpp-python 0.", "with images", "Models run on", "stock", "'abacus'"):
        assert words in result.stdout


def test_verify_runs_operations_on_each_device():
    result = run("--verify", "--json")
    verdict = json.loads(result.stdout)["verified"]["CPU"]
    assert (result.exit_code, verdict["fault"]) == (0, None)
    assert "Q4_0 matmuls" in verdict["right"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        ("lambda *_: False", "CPU gives wrong results for Q4_0 matmuls"),
        ("lambda *_: signal.raise_signal(signal.SIGILL)", "instructions that this CPU lacks"),
    ],
)
def test_verify_names_a_device_that_is_wrong_or_crashes(tmp_path, monkeypatch, spoil, words):
    (tmp_path / "spoiled.py").write_text(
        "import signal\nfrom foredraft.llama.verify import self_check, verify_device\n"
        f"self_check.agrees = {spoil}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run_in_child = child.run_in_child

    def spoiled(what, function, *arguments):
        return run_in_child(what, function.replace("foredraft.llama.verify", "spoiled"), *arguments)

    monkeypatch.setattr("foredraft.cli.doctor.run_in_child", spoiled)
    result = run("--verify")
    assert result.exit_code == 1 and words in result.stdout


def test_it_outlives_a_llama_cpp_that_crashes_and_names_the_cause(tmp_path, monkeypatch):
    (tmp_path / "llama_cpp.py").write_text("import signal; signal.raise_signal(signal.SIGILL)")
    monkeypatch.syspath_prepend(tmp_path)
    result = run("--json")
    assert result.exit_code == 1
    (advice,) = json.loads(result.stdout)["advice"]
    assert "instructions that this CPU lacks" in advice


@pytest.mark.parametrize(
    ("machine", "build", "words"),
    [
        ({}, {}, None),
        ({"gpu_backend": "cuda"}, {}, "make install BACKEND=cuda"),
        ({"gpu_backend": "cuda"}, {"accelerators": ["CUDA0"]}, None),
        ({}, {"cpu_features": ["SSE3"]}, "experts on the CPU run slowly"),
        ({"has_avx2": False}, {"cpu_features": ["NEON"]}, None),
        ({}, {"images": False}, "cannot read images"),
    ],
)
def test_advice_is_given_only_where_it_helps(machine, build, words):
    sound = {"accelerators": [], "cpu_features": ["AVX2"], "kernels_reason": None, "images": True}
    advice = advise({"gpu_backend": None, "has_avx2": True, "llama_cpp": sound | build} | machine)
    assert [words in sentence for sentence in advice] == ([True] if words else [])


def test_on_windows_the_advice_needs_no_make(monkeypatch):
    build = {"accelerators": [], "cpu_features": [], "kernels_reason": None, "images": False}
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        said = " ".join(advise({"gpu_backend": "cuda", "has_avx2": True, "llama_cpp": build}))
    assert "make" not in said
    assert r"py scripts\install.py --test-tools --backend cuda" in said
