"""Builds wheels into dist/ that install with no compiler, and run on any CPU of this kind.

llama.cpp's back ends become libraries that are loaded at run time: one for each generation of CPU,
one for RPC, and one for each GPU back end that is named. build/dist keeps the compiler's work.
"""

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import install

WORK = install.ROOT / "build" / "dist"
TOOLS = WORK / "tools" / install.BIN.name
PIP = [str(TOOLS / install.PYTHON.name), "-m", "pip", "--disable-pip-version-check"]
BUILD_TOOLS = (
    *("scikit-build-core>=0.10", "cmake", "ninja"),
    *("auditwheel>=6.2; sys_platform == 'linux'", "patchelf; sys_platform == 'linux'"),
)
PORTABLE = {
    "GGML_NATIVE": "OFF",
    "GGML_BACKEND_DL": "ON",
    "GGML_CPU_ALL_VARIANTS": "ON",
    "GGML_RPC": "ON",
    "GGML_RPC_RDMA": "OFF",
    "LLAVA_BUILD": "ON",
    "LLAMA_OPENSSL": "OFF",
    # A wheel holds no links, so each versioned name would be one more copy of the library.
    "CMAKE_PLATFORM_NO_VERSIONED_SONAME": "ON",
    "CMAKE_INSTALL_BINDIR": "llama_cpp/lib",
    "CMAKE_INSTALL_LIBDIR": "llama_cpp/lib",
    "CMAKE_INSTALL_RPATH": "@loader_path" if sys.platform == "darwin" else "$ORIGIN",
    "CMAKE_PROJECT_llama_cpp_INCLUDE": Path(__file__).resolve().with_suffix(".cmake").as_posix(),
}
CPU_VARIANT = re.compile(r"^#?(?P<call> +ggml_add_cpu_backend_variant\((?P<name>[\w.]+))", re.M)
LEFT_OUT = ("include", "llama_cpp/lib/cmake", "llama_cpp/lib/pkgconfig", "*.lib")
# What a back end takes from its driver or toolkit. Where they are missing, it is passed over.
VENDORS_LIBRARIES = (
    *("libcu*", "libnccl*", "libvulkan*", "libamdhip*", "libhip*", "libroc*", "librccl*"),
    *(
        "libopenvino*",
        "libtbb*",
        "libOpenCL*",
        "libascend*",
        "libnnopbase*",
        "libopapi*",
        "libacl*",
    ),
)


def tools_path() -> str:
    return os.pathsep.join([str(TOOLS), install.tool_path()])


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, env={**os.environ, "PATH": tools_path()})


def bindings_source(pin: str) -> Path:
    source = WORK / pin.replace("==", "-")
    if not source.is_dir():
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            run(
                *(*PIP, "download", "--quiet", "--no-deps", "--no-build-isolation"),
                *("--no-binary", "llama-cpp-python", "--dest", scratch, pin),
            )
            shutil.unpack_archive(next(Path(scratch).glob("*.tar.gz")), scratch)
            next(Path(scratch).glob("*/pyproject.toml")).parent.replace(source)
    return source


def compiler_lacks_sme() -> bool:
    """Arm's matrix extension, which came with GCC 14."""
    if platform.machine() != "aarch64":
        return False
    probe = [*shlex.split(os.environ.get("CC") or "cc"), "-march=armv9.2-a+sme", "-E", "-xc", "-"]
    return subprocess.run(probe, input=b"", capture_output=True).returncode != 0


def keep_cpu_variants(source: Path, wanted: list[str]) -> None:
    """ggml builds one variant or all, so the others are commented out of its list."""
    path = source / "vendor/llama.cpp/ggml/src/CMakeLists.txt"
    before = path.read_text("utf-8")
    known = [found["name"] for found in CPU_VARIANT.finditer(before)]
    if unknown := [name for name in wanted if name not in known]:
        sys.exit(f"foredraft: CPUS={unknown[0]} is not one of {', '.join(known)}.")
    if not wanted and compiler_lacks_sme():
        install.say("this compiler lacks SME, so Armv9.2 CPUs will run the code for Armv8.6.")
        wanted = [name for name in known if not name.startswith("armv9.2")]

    def switched(found: re.Match[str]) -> str:
        return found["call"] if found["name"] in (wanted or known) else f"#{found['call']}"

    if (after := CPU_VARIANT.sub(switched, before)) != before:
        path.write_text(after, "utf-8")


def build_settings(backends: list[str]) -> list[str]:
    """Every back end is named, on or off, since CMake remembers the last build's."""
    switches = dict.fromkeys(install.SWITCHES.values(), "OFF")
    switches |= {install.SWITCHES[backend]: "ON" for backend in backends}
    return [
        f"build-dir={WORK / 'cmake'}",
        f"wheel.exclude={';'.join(LEFT_OUT)}",
        *(f"cmake.define.{name}={value}" for name, value in (PORTABLE | switches).items()),
    ]


def build_bindings(pin: str, backends: list[str], cpus: list[str], folder: Path) -> None:
    source = bindings_source(pin)
    keep_cpu_variants(source, cpus)
    # The build installs into its source too, and would pack an earlier build's back ends.
    shutil.rmtree(source / "llama_cpp" / "lib", ignore_errors=True)
    install.say(f"compiling llama.cpp for {', '.join([*(cpus or ['every CPU']), *backends])}.")
    install.run_with_progress(
        [
            *(*PIP, "wheel", "--verbose", "--no-deps", "--no-build-isolation"),
            *(f"--config-settings={setting}" for setting in build_settings(backends)),
            *("--wheel-dir", str(folder), str(source)),
        ],
        PATH=tools_path(),
    )


def build_foredraft(folder: Path) -> None:
    install.say("building Foredraft and its kernels.")
    install.run_with_progress(
        [*PIP, "wheel", "--no-deps", "--wheel-dir", str(folder), str(install.ROOT)],
        FOREDRAFT_REQUIRE_KERNELS="1",
    )


def publish(wheel: Path, output: Path) -> None:
    """On Linux a wheel gains OpenMP's library, and a tag that names the oldest glibc it runs on."""
    output.mkdir(parents=True, exist_ok=True)
    for earlier in output.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
        earlier.unlink()
    if sys.platform == "linux" and not wheel.name.endswith("-any.whl"):
        excluded = [f"--exclude={pattern}" for pattern in VENDORS_LIBRARIES]
        run(TOOLS / "auditwheel", "repair", *excluded, "--wheel-dir", output, wheel)
    else:
        shutil.copy(wheel, output)


def listed(names: str) -> list[str]:
    return names.lower().replace(",", " ").split()


def chosen_backends(named: str) -> list[str]:
    """Never the building machine's GPU, but every Mac has Metal."""
    names = [install.ALIASES.get(name, name) for name in listed(named)]
    backends = {name for name in names if name != "cpu"}
    for name in backends:
        if name not in install.SWITCHES:
            sys.exit(f"foredraft: BACKEND={name} is not one of {', '.join(install.FLAGS)}.")
        if not install.has_toolkit(name):
            sys.exit(f"foredraft: BACKEND={name} needs {install.TOOLS[name]}. See docs/install.md.")
    return sorted(backends | {"metal"} if sys.platform == "darwin" else backends)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="", help="GPU back ends to add, as in cuda,vulkan")
    parser.add_argument("--cpus", default="", help="as in x64,haswell. Empty: all of ggml's")
    parser.add_argument("--only", choices=("bindings", "foredraft"), help="one of the two wheels")
    parser.add_argument("--pin", help="the bindings, as NAME==VERSION. Default: pyproject.toml's")
    options = parser.parse_args()
    backends, output = chosen_backends(options.backend), install.ROOT / "dist"
    try:
        if not any(TOOLS.glob("pip*")):
            run(sys.executable, "-m", "venv", TOOLS.parent)
        run(*PIP, "install", "--quiet", *BUILD_TOOLS)
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            if options.only != "foredraft":
                pin = options.pin or install.requirement()
                build_bindings(pin, backends, listed(options.cpus), Path(scratch))
            if options.only != "bindings":
                build_foredraft(Path(scratch))
            for wheel in Path(scratch).glob("*.whl"):
                publish(wheel, output)
    except OSError as error:
        sys.exit(f"foredraft: the build failed: {error}")
    except subprocess.CalledProcessError:
        sys.exit("foredraft: the build failed; the cause is above. See docs/install.md.")
    install.say(f"the wheels are in {output}. Install them together, with pip.")


if __name__ == "__main__":
    main()
