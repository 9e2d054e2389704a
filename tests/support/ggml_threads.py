"""A build with or without OpenMP, made by putting ggml's scheduler of threads in front."""

import os
import subprocess

from foredraft.llama import library
from tests.support.memory_account import SOURCE


def with_scheduler(shim, *more):
    """Compiles it to `shim` with `more` flags or sources. Returns the environment that loads it."""
    folders = [f"-I{SOURCE / 'ggml' / each}" for each in ("include", "src", "src/ggml-cpu")]
    libraries = [library.folder() / f"libggml-{name}.so" for name in ("cpu", "base")]
    flags = ["-shared", "-fPIC", "-w", "-march=native", "-D_GNU_SOURCE", *folders]
    flags.append(f"-Wl,-rpath,{library.folder()}")
    scheduler = SOURCE / "ggml/src/ggml-cpu/ggml-cpu.c"
    subprocess.run(["cc", *flags, scheduler, *more, *libraries, "-o", shim], check=True)
    return os.environ | {"LD_PRELOAD": str(shim)}
