"""llama.cpp's own account of a context's memory. Only C++ can read it, so this compiles a shim."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import llama_cpp
import pytest

from foredraft.llama.breakdown import HOST, Usage
from foredraft.llama.library import call
from foredraft.llama.pinned.facts import BINDINGS_VERSION
from scripts.install import source_folder

# Found before any test can point the cache variables elsewhere.
SOURCE = Path(os.environ.get("FOREDRAFT_LLAMA_CPP_SOURCE") or source_folder(BINDINGS_VERSION))
_SHIM = """
#include "llama-ext.h"
extern "C" void visit(const llama_context *context, void (*each)(void *, size_t, size_t, size_t)) {
    for (auto &[type, bytes] : llama_get_memory_breakdown(context))
        each(type, bytes.model, bytes.context, bytes.compute);
}
"""


@cache
def _shim():
    folders = [f"-I{SOURCE / folder}" for folder in ("ggml/include", "include", "src")]
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++17", "-shared", "-fPIC", *folders, "-xc++", "-", "-xnone"]
        command += [llama_cpp.llama_cpp._lib._name, "-o", f"{folder}/shim.so"]
        subprocess.run(command, input=_SHIM, text=True, check=True)
        return ctypes.CDLL(f"{folder}/shim.so")


def exact_breakdown(context, devices):
    """It counts a cache of experts as `cache`."""
    names = {device.handle: device.name for device in devices}
    usage = dict.fromkeys([*names.values(), HOST], Usage())

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_size_t] * 3)
    def add(buffer_type, *sizes):
        device = call("backend_buft_get_device", buffer_type)
        is_host = call("backend_buft_is_host", buffer_type, returns=ctypes.c_bool)
        usage[HOST if is_host else names.get(device, HOST)] += Usage(*sizes)

    _shim().visit(ctypes.c_void_p(context.native), add)
    return usage


def about(size, padding=0):
    """The log rounds each of a few sizes to 0.01 MiB."""
    return pytest.approx(size, rel=1e-3, abs=(32 << 10) + padding)
