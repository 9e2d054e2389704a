import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from scripts import install

ROOT = Path(__file__).parent.parent


def test_an_unpacked_wheel_finds_its_recipes_and_web_ui(tmp_path, monkeypatch):
    # The only hook compiles the kernels, which takes long and has tests of its own.
    monkeypatch.setenv("HATCH_BUILD_NO_HOOKS", "true")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    monkeypatch.setenv("FOREDRAFT_HOME", str(tmp_path / "home"))
    script = "from foredraft.catalog.catalog import Catalog; print(Catalog().starter().path)"

    found = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path / "site", text=True
    )

    bundled = tmp_path / "site/foredraft/bundled"
    assert Path(found.strip()).parent == bundled / "recipes"
    for name in ("recipes", "webui"):
        shipped, kept = (
            {path.relative_to(top) for path in (top / name).rglob("*") if path.is_file()}
            for top in (bundled, ROOT)
        )
        assert shipped == kept


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's device files")
@pytest.mark.parametrize(
    ("devices", "tools", "backend"),
    [
        ([], ["nvcc", "hipconfig", "glslc"], "cpu"),
        (["nvidia0"], ["nvcc"], "cuda"),
        (["nvidia0"], [], "cpu"),
        (["kfd", "dri/renderD128"], ["hipconfig", "glslc"], "rocm"),
        (["kfd", "dri/renderD128"], ["nvcc", "glslc"], "vulkan"),
    ],
)
def test_the_default_backend_follows_a_device_and_not_a_toolkit(
    tmp_path, monkeypatch, devices, tools, backend
):
    for name in [
        *(f"dev/{device}" for device in devices),
        "sys/class/drm/renderD128/device/vendor",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("0x1002\n")
    monkeypatch.setattr(install.shutil, "which", lambda tool, path: tool if tool in tools else None)
    assert install.detect_backend(tmp_path) == backend


def test_llama_cpp_is_compiled_once_for_each_backend_and_never_taken_from_pips_cache(
    tmp_path, monkeypatch
):
    builds, installs = [], []

    def pip(*arguments, **variables):
        if arguments[0] == "install":
            installs.append(Path(arguments[-1]).read_text())
            return
        assert "--no-cache-dir" in arguments
        builds.append(variables["CMAKE_ARGS"])
        Path(arguments[arguments.index("--wheel-dir") + 1], "llama.whl").write_text(builds[-1])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(install, "STATE", tmp_path / "state.json")
    monkeypatch.setattr(install, "has_toolkit", lambda _: True)
    monkeypatch.setattr(install, "pip", pip)
    monkeypatch.setattr(
        install, "run_with_progress", lambda command, **given: pip(*command, **given)
    )
    state = {}
    for state["backend"] in ("cpu", "cpu", "cuda", "cpu"):
        install.install_llama(state)

    cpu, cuda = builds
    assert "-DGGML_NATIVE=ON" in cpu
    assert "-DGGML_CUDA=ON" in cuda
    assert installs == [cpu, cuda, cpu]
