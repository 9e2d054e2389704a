"""Installs what is missing into .venv. It runs before anything is installed: stdlib only.

llama.cpp takes minutes to compile, and pip's cache cannot tell one build from another. So each
build is kept in the user's cache folder, under a key made of all that went into it.
"""

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STATE = VENV / "foredraft-install.json"

# LLAVA_BUILD is mtmd, which reads images. RDMA would tie the wheel to the builder's libibverbs.
# GGML_NATIVE is spelled out because ggml drops it whenever SOURCE_DATE_EPOCH is set.
COMMON_FLAGS = "-DLLAVA_BUILD=ON -DGGML_RPC=ON -DGGML_RPC_RDMA=OFF -DGGML_NATIVE=ON"
# The bindings do not install these back ends' libraries, so CMake's own rule has to.
_BESIDE_BINDINGS = "-DCMAKE_INSTALL_LIBDIR=llama_cpp/lib -DCMAKE_INSTALL_RPATH=$ORIGIN"
FLAGS = {
    "cpu": "-DGGML_METAL=OFF" if sys.platform == "darwin" else "",
    "cuda": "-DGGML_CUDA=ON",
    "rocm": "-DGGML_HIP=ON",
    "vulkan": "-DGGML_VULKAN=ON",
    "metal": "-DGGML_METAL=ON",
    "openvino": f"-DGGML_OPENVINO=ON {_BESIDE_BINDINGS}",
    "cann": f"-DGGML_CANN=ON {_BESIDE_BINDINGS}",
}
ALIASES = {"ascend": "cann", "hip": "rocm"}
TOOLS = {"cuda": "nvcc", "rocm": "hipconfig", "vulkan": "glslc"}
TOOLKIT_FOLDERS = ("/usr/local/cuda/bin", "/opt/rocm/bin")
GPU_VENDORS = ("0x1002", "0x10de", "0x8086")


def say(message: str) -> None:
    print(f"foredraft: {message}", file=sys.stderr, flush=True)


def tool_path() -> str:
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *TOOLKIT_FOLDERS])


def has_toolkit(backend: str) -> bool:
    return backend not in TOOLS or shutil.which(TOOLS[backend], path=tool_path()) is not None


def backends_for_devices(root: Path = Path("/")) -> list[str]:
    """The back ends that could drive a GPU of this machine, best first."""
    if sys.platform == "darwin":
        return ["metal"] if platform.machine() == "arm64" else []
    found = []
    # WSL shows an NVIDIA card through its driver library, not through a device file.
    if any(root.glob("dev/nvidia[0-9]*")) or (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        found.append("cuda")
    if (root / "dev/kfd").exists():
        found.append("rocm")
    for node in root.glob("dev/dri/renderD*"):
        vendor = root / "sys/class/drm" / node.name / "device/vendor"
        if vendor.exists() and vendor.read_text().strip() in GPU_VENDORS:
            return [*found, "vulkan"]
    return found


def detect_backend(root: Path = Path("/")) -> str:
    candidates = backends_for_devices(root)
    for backend in candidates:
        if has_toolkit(backend):
            return backend
    if candidates:
        tools = " or ".join(TOOLS[backend] for backend in candidates)
        say(f"found a GPU but no {tools}, so it will sit unused. See docs/install.md.")
    return "cpu"


def cmake_args(backend: str) -> str:
    return " ".join(filter(None, [COMMON_FLAGS, FLAGS[backend], os.environ.get("CMAKE_ARGS")]))


def cpu_features() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    info = Path("/proc/cpuinfo")
    listed = re.search(r"^(?:flags|Features).*", info.read_text() if info.exists() else "", re.M)
    return " ".join(sorted(listed[0].split())) if listed else platform.processor()


def requirement() -> str:
    pinned = re.search(r'"(llama-cpp-python==[^"]+)"', (ROOT / "pyproject.toml").read_text())
    assert pinned is not None
    return pinned[1]


def build_key(backend: str) -> str:
    inputs = [cmake_args(backend), cpu_features(), platform.machine(), *platform.libc_ver()]
    digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12]
    return f"{requirement().replace('==', '-')}-{backend}-{digest}"


def wheel_cache() -> Path:
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or default).expanduser() / "foredraft" / "wheels"


def pip(*arguments: str, **variables: str) -> None:
    command = [str(PYTHON), "-m", "pip", "--disable-pip-version-check", *arguments]
    subprocess.run(command, check=True, cwd=ROOT, env={**os.environ, **variables})


def llama_wheel(backend: str) -> Path:
    folder = wheel_cache() / build_key(backend)
    if not any(folder.glob("*.whl")):
        if not has_toolkit(backend):
            sys.exit(f"foredraft: BACKEND={backend} needs {TOOLS[backend]}. See docs/install.md.")
        say(f"compiling llama.cpp for {backend}. This happens once, and takes several minutes.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            pip(
                *("wheel", "--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python"),
                *("--wheel-dir", scratch, requirement()),
                CMAKE_ARGS=cmake_args(backend),
                PATH=tool_path(),
            )
            built = next(Path(scratch).glob("*.whl"))
            built.replace(folder / built.name)
    return next(folder.glob("*.whl"))


def install_llama(state: dict[str, str]) -> None:
    backend = detect_backend() if state["backend"] == "auto" else state["backend"]
    if state.get("llama") == build_key(backend):
        return
    try:
        wheel = llama_wheel(backend)
    except subprocess.CalledProcessError:
        if state["backend"] != "auto" or backend == "cpu":
            raise
        say(f"the {backend} build failed; using the CPU. BACKEND={backend} tries again.")
        backend = state["backend"] = "cpu"
        wheel = llama_wheel(backend)
    say(f"installing llama.cpp for {backend}.")
    # If the install is interrupted, neither the old build nor the new one is in place.
    state.pop("llama", None)
    STATE.write_text(json.dumps(state))
    pip("install", "--quiet", "--force-reinstall", "--no-deps", str(wheel))
    state["llama"] = build_key(backend)


def project_key() -> str:
    """Changes with the dependencies, the kernels' source, and the checkout's place."""
    native = [path for path in (ROOT / "server").rglob("*") if path.suffix in (".c", ".h", ".inc")]
    digest = hashlib.sha256(str(ROOT).encode())
    for path in [ROOT / "pyproject.toml", ROOT / "hatch_build.py", *sorted(native)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def install_project(state: dict[str, str], test_tools: bool) -> None:
    key = project_key()
    if state.get("test_tools" if test_tools else "project") == key:
        return
    say("installing Foredraft and its dependencies.")
    pip("install", "--quiet", "--editable", ".[test]" if test_tools else ".")
    state["project"] = key
    if test_tools:
        state["test_tools"] = key


def read_state() -> dict[str, str]:
    try:
        return dict(json.loads(STATE.read_text()))
    except (OSError, ValueError):
        return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="", help="empty: as last time, or else auto")
    parser.add_argument("--test-tools", action="store_true")
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("foredraft: needs Python 3.11 or later. Name one: make PYTHON=python3.11")
    state = read_state() if PYTHON.exists() else {}
    asked = options.backend.strip().lower() or state.get("backend", "auto")
    state["backend"] = ALIASES.get(asked, asked)
    if state["backend"] not in ("auto", *FLAGS):
        sys.exit(f"foredraft: BACKEND={asked} is not one of auto, {', '.join(FLAGS)}.")
    try:
        if not (PYTHON.exists() and (VENV / "bin" / "pip").exists()):
            subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
        install_llama(state)
        STATE.write_text(json.dumps(state))
        install_project(state, options.test_tools)
        STATE.write_text(json.dumps(state))
    except subprocess.CalledProcessError:
        sys.exit("foredraft: the install failed; the cause is above. See docs/install.md.")


if __name__ == "__main__":
    main()
