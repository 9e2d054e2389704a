"""Foredraft installed for Windows, in Wine. All but Foredraft itself is kept between runs.

Python is conda-forge's. llama.cpp is compiled by MinGW, so its C runtime is not the kernels', as
Visual C++'s need not be. The kernels are built as on Windows, but by the Zig for Linux: the one for
Windows cannot use its cache in Wine 8.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import filelock
import llama_cpp
import platformdirs
from packaging.requirements import Requirement

from foredraft.llama.kernels import build
from scripts import install

MINGW = "x86_64-w64-mingw32-{}-posix".format
MISSING = [name for name in ("wine", MINGW("g++"), "cmake", "micromamba") if not shutil.which(name)]
FOLDER = platformdirs.user_cache_path("foredraft", appauthor=False) / "tests" / "wine"
PYTHON, ZIG = FOLDER / "python", FOLDER / "zig"
PACKAGES = PYTHON / "Lib" / "site-packages"
ENVIRONMENT = {
    "PATH": os.defpath,
    "HOME": str(FOLDER),
    "LANG": "C.UTF-8",
    "WINEPREFIX": str(FOLDER / "prefix"),
    "WINEPATH": f"Z:{PYTHON / 'Library' / 'bin'}",
    "WINEDEBUG": "-all",
    # numpy calls functions that only Microsoft's C runtime has. It comes with that Python.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",
}
# Packages written in Rust need this function, which came with Wine 8.14.
PROCESS_PRNG = """
int SystemFunction036(void *, unsigned);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) {
    return (char)SystemFunction036(bytes, count);
}
"""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def command(*arguments):
    given = [windows_path(each) if isinstance(each, Path) else str(each) for each in arguments]
    return ["wine", str(PYTHON / "python.exe"), *given]


def python(*arguments, cwd=FOLDER, **variables):
    """What Windows' Python printed."""
    done = subprocess.run(
        command(*arguments),
        cwd=cwd,
        env=ENVIRONMENT | variables,
        input=b"",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    said = done.stdout.decode(errors="replace")
    assert done.returncode == 0, said
    return said


def run(*arguments, **options):
    subprocess.run(list(map(str, arguments)), check=True, **options)


def start_wine():
    """Its services would otherwise start with a test's program, and hold that one's pipe open."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    (FOLDER / "prefix").mkdir(exist_ok=True)
    subprocess.run(["wineserver", "-k"], env=ENVIRONMENT, **quiet)
    run("wineserver", "-p", env=ENVIRONMENT, **quiet)
    run("wine", "wineboot", env=ENVIRONMENT, **quiet)


def install_python():
    options = ["--yes", "--quiet", "--platform", "win-64", "--channel", "conda-forge"]
    run("micromamba", "create", *options, "--prefix", PYTHON, "python=3.11")
    shim = [MINGW("gcc"), "-shared", "-xc", "-", "-o", PYTHON / "bcryptprimitives.dll"]
    run(*shim, input=PROCESS_PRNG, text=True)


def pip_install(*arguments):
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade", *arguments)


def install_zig(wanted):
    pip_install("--target", ZIG, wanted)


def install_packages(wanted):
    for_windows = ["--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:"]
    pip_install(*for_windows, "--target", PACKAGES, *wanted)


def install_bindings(version):
    source = install.unpack_source(version, install.BUILT_SOURCE, FOLDER / f"source-{version}")
    work = FOLDER / f"build-{version}"
    settings = {
        "CMAKE_SYSTEM_NAME": "Windows",
        "CMAKE_SYSTEM_PROCESSOR": "AMD64",
        "CMAKE_C_COMPILER": MINGW("gcc"),
        "CMAKE_CXX_COMPILER": MINGW("g++"),
        "CMAKE_BUILD_TYPE": "None",
        # For later versions of Windows, ggml uses a type that these headers lack.
        "CMAKE_C_FLAGS": "-O1 -D_WIN32_WINNT=0x0601 -Wa,-muse-unaligned-vector-move",
        "CMAKE_CXX_FLAGS": "-Wa,-muse-unaligned-vector-move,-mbig-obj",
        "CMAKE_SHARED_LIBRARY_PREFIX_CXX": "",
        "BUILD_SHARED_LIBS": "ON",
        **{f"GGML_{name}": "ON" for name in ("AVX", "AVX2", "FMA", "F16C")},
        **{f"GGML_{name}": "OFF" for name in ("NATIVE", "OPENMP", "LLAMAFILE", "CCACHE")},
        **{
            f"LLAMA_BUILD_{name}": "OFF"
            for name in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
        },
    }
    defined = [f"-D{name}={value}" for name, value in settings.items()]
    run("cmake", "-S", source / "vendor/llama.cpp", "-B", work, *defined)
    run("cmake", "--build", work, "--target", "llama")
    libraries = PACKAGES / "llama_cpp" / "lib"
    shutil.copytree(source / "llama_cpp", libraries.parent, dirs_exist_ok=True)
    shutil.copytree(work / "bin", libraries, dirs_exist_ok=True)
    for name in ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll"):
        found = subprocess.check_output([MINGW("g++"), f"-print-file-name={name}"], text=True)
        shutil.copy(found.strip(), libraries)
    (metadata := PACKAGES / f"llama_cpp_python-{version}.dist-info").mkdir(exist_ok=True)
    shutil.copy(source / "PKG-INFO", metadata / "METADATA")


def install_foredraft():
    shutil.rmtree(copy := FOLDER / "checkout", ignore_errors=True)
    ignored = shutil.ignore_patterns(
        ".[!g]*", ".git", "*.so", "__pycache__", "build", "dist", "*.gguf"
    )
    shutil.copytree(install.ROOT, copy, ignore=ignored)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    python("-m", "pip", "install", *offline, "--force-reinstall", copy)
    return copy


def install_kernels():
    library = PACKAGES / "foredraft/llama/kernels/foredraft_kernels.dll"
    with (
        patch.multiple(build, _WINDOWS=True, LIBRARY=library),
        patch.object(sys, "path", [str(ZIG), *sys.path]),
        patch.dict(os.environ, PYTHONPATH=str(ZIG), ZIG_GLOBAL_CACHE_DIR=str(FOLDER / "zig-cache")),
    ):
        build.build(library, ["-target", "x86_64-windows-gnu"])


def requirements():
    """pip would read their markers as Linux does, and so also miss colorama."""
    project = tomllib.loads((install.ROOT / "pyproject.toml").read_text())["project"]
    return [
        *(
            f"{each.name}{each.specifier}"
            for each in map(Requirement, project["dependencies"])
            if each.name != "llama-cpp-python"
            and (not each.marker or each.marker.evaluate({"sys_platform": "win32"}))
        ),
        *("colorama", "diskcache", "hatchling", "hypothesis", "pip", "pytest"),
    ]


def once(step, *arguments):
    done = FOLDER / f"{step.__name__}.done"
    if not done.exists() or done.read_text() != repr(arguments):
        step(*arguments)
        done.write_text(repr(arguments))


@contextmanager
def installed():
    """Yields a copy of the checkout, whose tests find the installed package."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(FOLDER / "lock"):
        once(install_python)
        once(install_zig, build.ZIG)
        once(install_packages, requirements())
        once(install_bindings, llama_cpp.__version__)
        try:
            start_wine()
            checkout = install_foredraft()
            install_kernels()
            yield checkout
        finally:
            subprocess.run(["wineserver", "-k"], env=ENVIRONMENT)
