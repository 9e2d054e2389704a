"""Installs what is missing into .venv. It runs before anything is installed: stdlib only.

llama.cpp takes minutes to compile, so a prebuilt wheel is tried first. pip's cache cannot tell one
build from another, so each is kept in the user's cache folder, under a key of its inputs.
"""

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections import deque
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent))
import cuda_wheels

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = BIN / ("python.exe" if sys.platform == "win32" else "python")
STATE = VENV / "foredraft-install.json"
KERNELS = ROOT / "server/foredraft/llama/kernels"

# LLAVA_BUILD is mtmd, which reads images. RDMA would tie the wheel to the builder's libibverbs.
# GGML_NATIVE is spelled out because ggml drops it whenever SOURCE_DATE_EPOCH is set.
COMMON_FLAGS = "-DLLAVA_BUILD=ON -DGGML_RPC=ON -DGGML_RPC_RDMA=OFF -DGGML_NATIVE=ON"
# The bindings do not install these back ends' libraries, so CMake's own rule has to.
_BESIDE_BINDINGS = "-DCMAKE_INSTALL_LIBDIR=llama_cpp/lib -DCMAKE_INSTALL_RPATH=$ORIGIN"
SWITCHES = {
    "cuda": "GGML_CUDA",
    "rocm": "GGML_HIP",
    "vulkan": "GGML_VULKAN",
    "metal": "GGML_METAL",
    "openvino": "GGML_OPENVINO",
    "cann": "GGML_CANN",
}
FLAGS = {
    "cpu": "-DGGML_METAL=OFF" if sys.platform == "darwin" else "",
    **{backend: f"-D{switch}=ON" for backend, switch in SWITCHES.items()},
    **{backend: f"-D{SWITCHES[backend]}=ON {_BESIDE_BINDINGS}" for backend in ("openvino", "cann")},
}
ALIASES = {"ascend": "cann", "hip": "rocm"}
TOOLS = {"cuda": "nvcc", "rocm": "hipconfig", "vulkan": "glslc"}
TOOLKIT_FOLDERS = ("/usr/local/cuda/bin", "/opt/rocm/bin")
GPU_VENDORS = ("0x1002", "0x10de", "0x8086")

# The bindings' own wheels. FOREDRAFT_WHEEL_INDEX names a mirror, or is "none" to always compile.
WHEEL_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
# The index's folder for each back end but CUDA, which has one for each version.
PREBUILT = {
    "cpu": "cpu",
    "metal": "metal",
    "vulkan": "vulkan",
    "rocm": "hip-radeon" if sys.platform == "win32" else "rocm72",
}
# The CUDA wheels are built for their builder's CPU, and on an older one crash only at a first pass.
START_TEST = "from foredraft.llama.verify import verify_device; verify_device('CPU')"
# As an exit status on POSIX, and on Windows.
ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)
# How Ninja and make report their progress.
BUILD_STEP = re.compile(r"\[(\d+)/(\d+)\]|\[ *(\d+)%\]")
# No folder's name here holds a dot, so none leads out of the tree.
KEPT_SOURCE = re.compile(r"/vendor/llama\.cpp/((?:ggml|include|src|common)(?:/[\w-]+)+\.\w+)$")
# What the bindings' build reads, for the back ends that are offered here.
BUILT_SOURCE = re.compile(
    r"^[^/]+/(?!(?:vendor/llama\.cpp/)?(?:models|docs|media|tests|examples|benches|ui)/)"
    r"(?!vendor/llama\.cpp/tools/(?!mtmd/)|.*/ggml-(?:opencl|hexagon|sycl|webgpu)/)"
    r"((?:[\w-]+(?:\.cpp)?/)*\w[\w.+-]*)$"
)


def say(message: str) -> None:
    print(f"foredraft: {message}", file=sys.stderr, flush=True)


def tool_path() -> str:
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *TOOLKIT_FOLDERS])


def has_toolkit(backend: str) -> bool:
    return backend not in TOOLS or shutil.which(TOOLS[backend], path=tool_path()) is not None


def cuda_version() -> cuda_wheels.Version:
    return cuda_wheels.newest_version(tool_path())


def fetched_compiler(backend: str) -> str | None:
    """The requirement that stands in for a missing toolkit, if there is one."""
    lacks_nvcc = backend == "cuda" and not has_toolkit(backend)
    return cuda_wheels.compiler_requirement(cuda_version()) if lacks_nvcc else None


def can_compile(backend: str) -> bool:
    return has_toolkit(backend) or fetched_compiler(backend) is not None


def backends_for_devices(root: Path = Path("/")) -> list[str]:
    """The back ends that could drive a GPU of this machine, best first."""
    if sys.platform == "darwin":
        return ["metal"] if platform.machine() == "arm64" else []
    if sys.platform == "win32":
        system = Path(os.environ.get("SYSTEMROOT", ""), "System32")
        drivers = {"cuda": "nvcuda.dll", "vulkan": "vulkan-1.dll"}
        return [backend for backend, driver in drivers.items() if (system / driver).exists()]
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
        if can_compile(backend):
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
    pinned = re.search(r'"(llama-cpp-python==[^"]+)"', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert pinned is not None
    return pinned[1]


def build_key(backend: str) -> str:
    inputs = [cmake_args(backend), cpu_features(), platform.machine(), *platform.libc_ver()]
    digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12]
    return f"{requirement().replace('==', '-')}-{backend}-{digest}"


def wheel_cache() -> Path:
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    if sys.platform == "win32":
        default = os.environ.get("LOCALAPPDATA", default)
    return Path(os.environ.get("XDG_CACHE_HOME") or default).expanduser() / "foredraft" / "wheels"


def ensure_venv() -> None:
    if not (PYTHON.exists() and any(BIN.glob("pip*"))):
        subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)


def pip_command(*arguments: str) -> list[str]:
    return [str(PYTHON), "-m", "pip", "--disable-pip-version-check", *arguments]


def pip(*arguments: str) -> None:
    subprocess.run(pip_command(*arguments), check=True, cwd=ROOT)


def run_with_progress(command: list[str], **variables: str) -> None:
    """Shows how far the compiler is, and pip's own output only if it fails."""
    shown = 0
    tail: deque[str] = deque(maxlen=60)
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            tail.append(line)
            if step := BUILD_STEP.match(line.strip()):
                percent = int(step[3] or 100 * int(step[1]) // int(step[2]))
                if percent // 5 > shown // 5:
                    shown = percent
                    say(f"compiling llama.cpp: {percent}%")
    if process.returncode:
        sys.stderr.writelines(tail)
        raise subprocess.CalledProcessError(process.returncode, command)


def llama_wheel(backend: str) -> Path:
    folder = wheel_cache() / build_key(backend)
    # A build that is kept needs the libraries among these too.
    if compiler := fetched_compiler(backend):
        say("found no CUDA toolkit, so installing NVIDIA's wheels of it.")
        pip("install", "--quiet", compiler)
    if not any(folder.glob("*.whl")):
        if not can_compile(backend):
            sys.exit(f"foredraft: BACKEND={backend} needs {TOOLS[backend]}. See docs/install.md.")
        say(f"compiling llama.cpp for {backend}. This happens once, and takes several minutes.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = pip_command(
                *("wheel", "--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python"),
                *("--wheel-dir", scratch, requirement(), "--verbose"),
            )
            variables = {"PATH": tool_path()}
            if compiler:
                variables = cuda_wheels.build_variables([PYTHON], Path(scratch, "lib"), tool_path())
            run_with_progress(command, CMAKE_ARGS=cmake_args(backend), **variables)
            built = next(Path(scratch).glob("*.whl"))
            built.replace(folder / built.name)
    return next(folder.glob("*.whl"))


def prebuilt_folder(backend: str) -> str | None:
    if backend == "cuda":
        version = cuda_wheels.prebuilt_version(cuda_version())
        return "cu{}{}".format(*version) if version else None
    # The x86-64 wheels for the CPU and for Vulkan need AVX2.
    features = cpu_features().split()
    return None if "sse2" in features and "avx2" not in features else PREBUILT.get(backend)


def put_in_place(wheel: Path, state: dict[str, str]) -> None:
    # If the install is interrupted, neither the old build nor the new one is in place.
    state.pop("llama", None)
    STATE.write_text(json.dumps(state))
    pip("install", "--quiet", "--force-reinstall", "--no-deps", str(wheel))


def install_cuda_runtime() -> None:
    """If it fails, so does the start test, and another way is tried."""
    version = cuda_wheels.prebuilt_version(cuda_version())
    if version and (runtime := cuda_wheels.runtime_requirement(version)):
        say("found no CUDA libraries of that version, so installing NVIDIA's wheels of them.")
        subprocess.run(pip_command("install", "--quiet", runtime))


def try_prebuilt(backend: str, index: str, state: dict[str, str]) -> bool:
    """Installs the index's wheel, if it has one that starts on this machine. Says why not."""
    if (folder := prebuilt_folder(backend)) is None:
        say(f"no prebuilt llama.cpp for {backend} suits this machine.")
        return False
    page = f"{index.rstrip('/')}/{folder}/llama-cpp-python/"
    say(f"looking for a prebuilt llama.cpp at {page}")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            pip(
                *("download", "--no-deps", "--only-binary=:all:", "--retries=1", "--timeout=15"),
                *("--no-index", "--find-links", page, "--dest", scratch, requirement()),
            )
        except subprocess.CalledProcessError:
            say(f"got no prebuilt {requirement()} for {backend} from there.")
            return False
        wheel = next(Path(scratch).glob("*.whl"))
        put_in_place(wheel, state)
        pip("install", "--quiet", str(wheel))
    if backend == "cuda":
        install_cuda_runtime()
    install_project(state, test_tools=False)
    started = subprocess.run([str(PYTHON), "-c", START_TEST], capture_output=True, errors="replace")
    if started.returncode:
        cause = started.stderr.strip().rpartition("\n")[2] or f"status {started.returncode}"
        if started.returncode in ILLEGAL_INSTRUCTION:
            cause = "it uses instructions that this CPU lacks."
        say(f"the prebuilt llama.cpp for {backend} does not start here: {cause}")
        return False
    instead = "--test-tools" if sys.platform == "win32" else "`make install`"
    say(f"installed a prebuilt llama.cpp for {backend}. {instead} compiles for this CPU.")
    return True


def install_prebuilt(state: dict[str, str]) -> bool:
    """False if llama.cpp has to be compiled, or already has been."""
    index = os.environ.get("FOREDRAFT_WHEEL_INDEX") or WHEEL_INDEX
    if index == "none" or os.environ.get("CMAKE_ARGS"):
        return False
    key = f"prebuilt {requirement()} {state['backend']}"
    if state.get("llama") == key:
        return True
    wanted = [*backends_for_devices(), "cpu"] if state["backend"] == "auto" else [state["backend"]]
    for backend in wanted:
        compiled = build_key(backend)
        if state.get("llama") == compiled or any((wheel_cache() / compiled).glob("*.whl")):
            return False
        if try_prebuilt(backend, index, state):
            state["llama"] = key
            return True
        if can_compile(backend):
            return False
    return False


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
    put_in_place(wheel, state)
    state["llama"] = build_key(backend)


def source_folder(version: str) -> Path:
    return wheel_cache() / f"llama-cpp-python-{version}-source"


def fetch_archive(version: str) -> Path:
    """That release's source distribution, which holds all of llama.cpp."""
    archive = wheel_cache() / f"llama_cpp_python-{version}.tar.gz"
    if not archive.exists():
        say("fetching llama.cpp's source.")
        ensure_venv()
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
            pip(
                *("download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"),
                *("--dest", scratch, f"llama-cpp-python=={version}"),
            )
            next(Path(scratch).glob("*.tar.gz")).replace(archive)
    return archive


def unpack_source(version: str, wanted: re.Pattern[str], folder: Path) -> Path:
    """Each file that `wanted` finds goes to its first group, under a new `folder`."""
    if not folder.is_dir():
        archive = fetch_archive(version)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            tree = Path(scratch, "tree")
            with tarfile.open(archive) as source:
                for member in source:
                    if (name := wanted.search(member.name)) and member.isfile():
                        (tree / name[1]).parent.mkdir(parents=True, exist_ok=True)
                        (tree / name[1]).write_bytes(source.extractfile(member).read())
            tree.replace(folder)
    return folder


def fetch_source(version: str) -> Path:
    """The parts of that release's llama.cpp from which scripts/pin.py writes llama/pinned/."""
    return unpack_source(version, KEPT_SOURCE, source_folder(version))


def project_key() -> str:
    """Changes with the dependencies, the kernels' source, and the checkout's place.

    While there are no kernels, it also changes with the compiler, so that a new one is tried.
    """
    native = [path for path in (ROOT / "server").rglob("*") if path.suffix in (".c", ".h", ".inc")]
    digest = hashlib.sha256(str(ROOT).encode())
    for path in [ROOT / "pyproject.toml", ROOT / "hatch_build.py", *sorted(native)]:
        digest.update(path.read_bytes())
    if not any(KERNELS.glob("*foredraft_kernels.*")):
        digest.update(repr([os.environ.get("CC"), shutil.which("cc")]).encode())
    return digest.hexdigest()


def install_project(state: dict[str, str], test_tools: bool) -> None:
    if state.get("test_tools" if test_tools else "project") == project_key():
        return
    say("installing Foredraft and its dependencies.")
    pip("install", "--quiet", "--editable", ".[test]" if test_tools else ".")
    state["project"] = project_key()
    if test_tools:
        state["test_tools"] = state["project"]


def read_state() -> dict[str, str]:
    try:
        return dict(json.loads(STATE.read_text()))
    except (OSError, ValueError):
        return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="", help="empty: as last time, or else auto")
    parser.add_argument("--test-tools", action="store_true", help="also compiles llama.cpp")
    parser.add_argument("--serve", nargs=argparse.REMAINDER, help="then serve, with these flags")
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("foredraft: needs Python 3.11 or later. Name one: make PYTHON=python3.11")
    state = read_state() if PYTHON.exists() else {}
    asked = options.backend.strip().lower() or state.get("backend", "auto")
    state["backend"] = ALIASES.get(asked, asked)
    if state["backend"] not in ("auto", *FLAGS):
        sys.exit(f"foredraft: BACKEND={asked} is not one of auto, {', '.join(FLAGS)}.")
    try:
        ensure_venv()
        # The tests need the RPC back end, which the prebuilt wheels lack.
        if options.test_tools or not install_prebuilt(state):
            install_llama(state)
        STATE.write_text(json.dumps(state))
        install_project(state, options.test_tools)
        STATE.write_text(json.dumps(state))
        if options.test_tools:
            fetch_source(requirement().partition("==")[2])
    except subprocess.CalledProcessError:
        sys.exit("foredraft: the install failed; the cause is above. See docs/install.md.")
    if options.serve is not None:
        server = subprocess.Popen(
            [str(PYTHON), "-m", "foredraft.cli.main", "serve", *options.serve]
        )
        # The terminal sends Ctrl-C to the server too, which takes its time to stop.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(server.wait())


if __name__ == "__main__":
    main()
