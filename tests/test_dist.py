"""What `make dist` asks of the bindings' build. The build itself is too long for a test."""

import importlib
import sys
from pathlib import Path

import pytest

LIST = """function(ggml_add_cpu_backend_variant tag_name)
    ggml_add_cpu_backend_variant_impl(${tag_name})
        ggml_add_cpu_backend_variant(x64)
        ggml_add_cpu_backend_variant(haswell    SSE42 AVX2)
            ggml_add_cpu_backend_variant(armv9.2_1    DOTPROD SME)
"""


@pytest.fixture
def dist(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "scripts")
    module = importlib.import_module("dist")
    monkeypatch.setattr(module, "compiler_lacks_sme", lambda: False)
    return module


@pytest.fixture
def variants(tmp_path):
    path = tmp_path / "vendor/llama.cpp/ggml/src/CMakeLists.txt"
    path.parent.mkdir(parents=True)
    path.write_text(LIST)
    return path


def left_out(variants):
    lines = [line for line in variants.read_text().splitlines() if line.startswith("#")]
    return [line.partition("(")[2].split()[0].rstrip(")") for line in lines]


def test_a_choice_of_cpus_lasts_for_one_build(dist, variants, tmp_path):
    dist.keep_cpu_variants(tmp_path, dist.listed("Haswell, "))
    assert left_out(variants) == ["x64", "armv9.2_1"]
    dist.keep_cpu_variants(tmp_path, [])
    assert variants.read_text() == LIST


def test_an_unknown_cpu_is_refused_with_the_known_ones(dist, variants, tmp_path):
    with pytest.raises(SystemExit, match="CPUS=zen9 is not one of x64, haswell, armv9"):
        dist.keep_cpu_variants(tmp_path, ["x64", "zen9"])
    assert variants.read_text() == LIST


def test_an_old_arm_compiler_builds_what_it_can_and_says_so(
    dist, variants, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(dist, "compiler_lacks_sme", lambda: True)
    dist.keep_cpu_variants(tmp_path, [])
    assert left_out(variants) == ["armv9.2_1"]
    assert "lacks SME" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal is always on")
def test_only_the_named_back_ends_are_on_and_nothing_follows_this_cpu(dist, monkeypatch):
    monkeypatch.setattr(dist.install, "has_toolkit", lambda backend: backend != "cuda")
    settings = dist.build_settings(dist.chosen_backends("cpu,HIP vulkan"))
    for setting in ("HIP=ON", "VULKAN=ON", "CUDA=OFF", "NATIVE=OFF", "BACKEND_DL=ON"):
        assert f"cmake.define.GGML_{setting}" in settings
    for named, cause in (("cuda", "needs nvcc"), ("auto", "is not one of")):
        with pytest.raises(SystemExit, match=cause):
            dist.chosen_backends(named)
