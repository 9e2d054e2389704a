"""Compile the kernels. The package's build runs this file alone, so it imports only the stdlib."""

import importlib.util
import itertools
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
_WINDOWS = sys.platform == "win32"
LIBRARY = Path(__file__).with_name(
    "foredraft_kernels.dll" if _WINDOWS else "libforedraft_kernels.so"
)
_ABI = Path(__file__).resolve().parents[1] / "pinned" / "ggml_abi.h"
_ATOMIC = Path(__file__).resolve().parents[2] / "platform" / "atomic.py"

# Clang and the C library's headers in one wheel, for a machine that has no compiler.
ZIG = "ziglang>=0.17,<0.18"

_FLAGS = (
    *("-std=gnu11", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"),
    *("-fno-strict-aliasing", "-Wall"),
    # A fused multiply-add that the compiler chose could differ between two tile heights.
    "-ffp-contract=off",
)
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")
_X86 = (_AVX512, _AVX2)
_ARM = (("-march=armv8.2-a+dotprod+i8mm",), ("-march=armv8.2-a+dotprod",))
# For each kind of machine, the flags of each variant.
VARIANT_FLAGS: dict[str, Sequence[Sequence[str]]] = {
    "x86_64": _X86,
    "amd64": _X86,
    "aarch64": _ARM,
    "arm64": _ARM,
}


class BuildError(Exception):
    """The kernels cannot be compiled here."""


def unsupported_platform() -> str | None:
    """Why this kind of machine has no kernels, or None if it has."""
    if platform.machine().lower() not in VARIANT_FLAGS:
        return f"the kernels are for x86-64 and ARM64, and this machine is {platform.machine()}"
    if _WINDOWS and VARIANT_FLAGS[platform.machine().lower()] is _ARM:
        return "on Windows the kernels are for x86-64, and this machine is ARM64"
    return None


def needs_zig() -> bool:
    """On Windows always: Visual C++ lacks GNU C, and GCC cannot align the stack for AVX there."""
    return not unsupported_platform() and (_WINDOWS or not (os.environ.get("CC") or _has_cc()))


@cache
def _has_cc() -> bool:
    """macOS has a `cc` that only offers to install one, and Linux may have one without headers."""
    try:
        probe = subprocess.run(
            ["cc", "-E", "-xc", "-"], input=b"#include <stdlib.h>", capture_output=True
        )
    except OSError:
        return False
    return probe.returncode == 0


def build(target: Path = LIBRARY, extra_flags: Sequence[str] = ()) -> None:
    """Compile the library. `target` is replaced in one step, and only on success."""
    if reason := unsupported_platform():
        raise BuildError(reason)
    units = compilation_units(VARIANT_FLAGS[platform.machine().lower()])
    with tempfile.TemporaryDirectory() as folder:
        if _WINDOWS:
            units.append((_write_imports(Path(folder)), ()))
        linked = _link(compile_units(units, Path(folder), extra_flags), extra_flags)
        with runpy.run_path(str(_ATOMIC))["atomic_write"](target) as partial:
            shutil.copy(linked, partial)


def ggml_functions() -> list[str]:
    """Those that the kernels call."""
    declarations = _ABI.read_text("utf-8").partition("visibility push")[2]
    return re.findall(r"(ggml_\w+)\(", declarations)


def _write_imports(folder: Path) -> Path:
    """A DLL must name the file of each function that it imports, and ggml's CPU code has many
    names. So each function jumps through a pointer, `to_NAME`, which the loader sets."""
    source = folder / "imports.c"
    source.write_text(
        "".join(
            f"__declspec(dllexport) void *to_{name};\n"
            f'__asm__(".text; .globl {name}; {name}: jmp *to_{name}(%rip)");\n'
            for name in ggml_functions()
        )
    )
    return source


def compilation_units(variants: Sequence[Sequence[str]]) -> list[tuple[Path, Sequence[str]]]:
    """Each source with its flags: those in simd/ once for each variant, and the others once."""
    arithmetic = sorted(SOURCES.glob("simd/**/*.c"))
    others = sorted(set(SOURCES.rglob("*.c")) - set(arithmetic))
    return [*itertools.product(arithmetic, variants), *((source, ()) for source in others)]


def compile_units(
    units: Sequence[tuple[Path, Sequence[str]]], folder: Path, extra_flags: Sequence[str]
) -> list[str]:
    """Compile into `folder`, and return the object files."""
    objects = [str(folder / f"{index}.o") for index in range(len(units))]
    commands = [
        [*_FLAGS, *flags, *extra_flags, "-c", str(source), "-o", output]
        for (source, flags), output in zip(units, objects, strict=True)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_run_compiler, commands))
    return objects


def _link(objects: Sequence[str], extra_flags: Sequence[str]) -> Path:
    """Beside the objects, since on Windows the linker leaves other files too."""
    linked = Path(objects[0]).with_name(LIBRARY.name)
    # ggml's symbols stay undefined until the library is loaded beside the bindings.
    undefined = ["-undefined", "dynamic_lookup"] if platform.system() == "Darwin" else []
    _run_compiler(["-shared", *undefined, *extra_flags, *objects, "-lm", "-o", str(linked)])
    return linked


def _run_compiler(arguments: Sequence[str]) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if needs_zig() and importlib.util.find_spec("ziglang"):
        # Zig would build for this very CPU, and has its own names for Arm's versions.
        compiler = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
        arguments = [each.replace("-march=armv8.2-a", "-mcpu=baseline+v8_2a") for each in arguments]
    try:
        result = subprocess.run(
            [*compiler, *arguments], capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise BuildError(f"cannot run the C compiler {compiler[0]}: {error.strerror}") from error
    if result.returncode:
        raise BuildError(f"{compiler[0]} failed: {result.stderr.strip()}")


if __name__ == "__main__":
    try:
        build()
    except BuildError as failure:
        sys.exit(str(failure))
