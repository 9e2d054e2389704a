"""Compile the kernels. The package's build runs this file alone, so it imports only the stdlib."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
LIBRARY = Path(__file__).parent / "libforedraft_kernels.so"

_FLAGS = (
    *("-std=gnu11", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"),
    *("-fno-strict-aliasing", "-Wall"),
    # A fused multiply-add that the compiler chose could differ between two tile heights.
    "-ffp-contract=off",
)
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")


class BuildError(Exception):
    """The kernels cannot be compiled here."""


def unsupported_platform() -> str | None:
    """Why this kind of machine has no kernels, or None if it has."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return f"the kernels are for x86-64, and this machine is {platform.machine()}"
    if os.name != "posix":
        return "the kernels do not support Windows"
    return None


def build(target: Path = LIBRARY, extra_flags: Sequence[str] = ()) -> None:
    """Compile the library. `target` is replaced in one step, and only on success."""
    if reason := unsupported_platform():
        raise BuildError(reason)
    units: list[tuple[Path, Sequence[str]]] = [
        (source, flags) for source in sorted(SOURCES.glob("simd/*.c")) for flags in (_AVX512, _AVX2)
    ]
    units += [(source, ()) for source in sorted(SOURCES.glob("*.c"))]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        commands = [
            [*_FLAGS, *flags, *extra_flags, "-c", str(source), "-o", output]
            for (source, flags), output in zip(units, objects, strict=True)
        ]
        list(pool.map(_run_compiler, commands))
        _link(objects, target, extra_flags)


def _link(objects: Sequence[str], target: Path, extra_flags: Sequence[str]) -> None:
    # ggml's symbols stay undefined until the library is loaded beside the bindings.
    undefined = ["-undefined", "dynamic_lookup"] if platform.system() == "Darwin" else []
    partial = target.with_name(f".{os.getpid()}-{target.name}")
    try:
        _run_compiler(["-shared", *undefined, *extra_flags, *objects, "-lm", "-o", str(partial)])
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _run_compiler(arguments: Sequence[str]) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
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
