"""CUDA for a machine that has NVIDIA's driver and no toolkit, from NVIDIA's wheels. Stdlib only."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

Version = tuple[int, ...]

# The versions for which the bindings have a wheel.
PREBUILT = ((11, 8), (12, 1), (12, 2), (12, 3), (12, 4), (12, 5), (13, 0), (13, 2))
# CUDA 13 dropped the cards before Turing, though its drivers still run them.
LEAST_CAPABILITY_OF_13, LAST_OF_12 = (7, 5), (12, 9)


def _versions(pattern: str, tool: str, *arguments: str, path: str) -> list[Version]:
    if not (program := shutil.which(tool, path=path)):
        return []
    said = subprocess.run([program, *arguments], capture_output=True, errors="replace").stdout
    return [tuple(map(int, found)) for found in re.findall(pattern + r"(\d+)\.(\d+)", said, re.M)]


def newest_version(path: str) -> Version:
    """That the driver and every card can run. If the driver does not say, the toolkit's, or ()."""
    found = _versions(r"CUDA (?:UMD )?Version: ", "nvidia-smi", path=path)
    found = found or _versions("release ", "nvcc", "--version", path=path) or [()]
    cards = _versions("^", "nvidia-smi", "--query-gpu=compute_cap", "--format=csv", path=path)
    has_old_card = any(card < LEAST_CAPABILITY_OF_13 for card in cards)
    return min(found[0], LAST_OF_12) if has_old_card else found[0]


def prebuilt_version(newest: Version) -> Version | None:
    return max((each for each in PREBUILT if each <= newest), default=None)


def runtime_requirement(version: Version) -> str | None:
    """What a build for that version needs to run. None if the system has it."""
    major = version[0]
    name = f"cublas64_{major}.dll" if sys.platform == "win32" else f"libcublas.so.{major}"
    # In a child, since Windows would keep a loaded library from being replaced.
    probe = [sys.executable, "-c", f"import ctypes; ctypes.CDLL({name!r}, winmode=0)"]
    if subprocess.run(probe, capture_output=True).returncode == 0:
        return None
    return "cuda-toolkit[cudart,cublas]=={}.{}.*".format(*version)


def compiler_requirement(newest: Version) -> str | None:
    """None if no wheel would do. Those before CUDA 13 hold no nvcc, and those for Windows lack
    the import libraries of cuBLAS."""
    if sys.platform != "linux" or newest < (13,) or not shutil.which("g++"):
        return None
    return f"cuda-toolkit[nvcc,cccl,cudart,cublas,nvml]>=13,<{newest[0]}.{newest[1] + 1}"


def _driver_library() -> list[Path]:
    """Wherever the system's loader finds it, as in WSL's or a container's own folder."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    mapped = re.search(r"/.*/libcuda\.so\S*$", Path("/proc/self/maps").read_text(), re.M)
    return [Path(mapped[0])] if mapped else []


def build_variables(pythons: list[Path], links: Path, path: str) -> dict[str, str]:
    """The environment in which CMake, on Linux, finds the wheels that `pythons` have installed.

    An nvcc on `path` comes first. The wheels have no plain `libNAME.so` for the linker, and no stub
    of the driver, so those are linked into `links`.
    """
    ask = "import sysconfig; print(sysconfig.get_path('platlib'), end='')"
    sites = [subprocess.check_output([python, "-c", ask], text=True) for python in pythons]

    def under(name: str) -> list[str]:
        return [str(Path(site, "nvidia", "cu13", name)) for site in sites]

    links.mkdir(parents=True, exist_ok=True)
    found = [file for folder in under("lib") for file in Path(folder).glob("libcu*.so.*")]
    for library in (*found, *_driver_library()):
        (link := links / f"{library.name.partition('.')[0]}.so").unlink(missing_ok=True)
        link.symlink_to(library)
    libraries = [str(links), *under("lib")]
    added = {
        "CPLUS_INCLUDE_PATH": under("include"),
        **dict.fromkeys(("CMAKE_LIBRARY_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH"), libraries),
    }
    return {"PATH": os.pathsep.join([path, *under("bin")])} | {
        name: os.pathsep.join(filter(None, [os.environ.get(name), *folders]))
        for name, folders in added.items()
    }
