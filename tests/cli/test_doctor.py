import json

import pytest
import typer
from typer.testing import CliRunner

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
