import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from foredraft.llama.kernels import build
from foredraft.llama.kernels.native import Library
from tests.llama.kernels.arrays import GRAPH_TESTS

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
PACKAGE = "foredraft/llama/kernels"


def build_wheel(folder):
    """Build a copy of the project that holds the kernels alone, and return the wheel."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    for package in (PACKAGE, "foredraft/llama/pinned", "foredraft/platform"):
        shutil.copytree(ROOT / "server" / package, folder / "server" / package, ignore=ignored)
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("recipes", "webui"):
        (folder / name).mkdir()
    (wheel,) = WheelBuilder(str(folder)).build(directory=str(folder), versions=["standard"])
    return Path(wheel)


@pytest.mark.slow
def test_the_wheel_ships_a_library_that_loads(library, tmp_path, monkeypatch):
    # The last -O wins, so the wrapper can make this build a quick one.
    monkeypatch.setenv("CC", """sh -c 'exec cc "$@" -Os' cc""")
    wheel = build_wheel(tmp_path)
    assert wheel.name.endswith(f"_{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = archive.extract(f"{PACKAGE}/{build.LIBRARY.name}", tmp_path / "installed")
    assert Library(Path(shipped)).variants() == library.variants()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_the_wheel_builds_without_a_working_compiler(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    wheel = build_wheel(tmp_path)
    assert wheel.name.endswith("-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.endswith(".so")]


@pytest.mark.parametrize(
    ("cc", "variable", "fetched"),
    [(None, "", True), ("exit 1", "", True), ("exit 0", "", False), (None, "clang", False)],
)
def test_a_compiler_is_fetched_only_where_none_works_or_is_named(
    library_path, tmp_path, monkeypatch, cc, variable, fetched
):
    if cc:
        (tmp_path / "cc").write_text(f"#!/bin/sh\n{cc}\n")
        (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", variable)
    assert (build.ZIG in WheelBuilder(str(ROOT)).config.dependencies) == fetched


def test_a_failed_build_keeps_the_old_library(library_path, tmp_path):
    target = tmp_path / "library.so"
    target.write_text("old")
    with pytest.raises(build.BuildError, match="no-such-flag"):
        build.build(target, ["--no-such-flag"])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def runtime_library(name):
    found = subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
    if not Path(found).is_absolute():
        pytest.skip(f"the C compiler has no {name}")
    return found


@pytest.mark.slow
def test_the_kernels_pass_their_tests_under_sanitizers(library_path, tmp_path):
    # ASan must find the C++ runtime at start-up to intercept llama.cpp's exceptions.
    preloaded = [runtime_library("libasan.so"), runtime_library("libstdc++.so")]
    target = tmp_path / "sanitized.so"
    build.build(target, ["-Os", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"])
    environment = {
        **os.environ,
        "FOREDRAFT_TEST_KERNELS": str(target),
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",
        "OMP_WAIT_POLICY": "passive",
    }
    files = [HERE / f"test_{name}.py" for name in GRAPH_TESTS]
    command = [sys.executable, "-m", "pytest", "-qsx", "-p", "no:cacheprovider", *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
