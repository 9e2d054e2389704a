"""A ggml back end, SIM0, that computes on the CPU and has the costs of a discrete GPU.

Unlike an RPC server, it has pinned host buffers, and takes over a CPU's weights for a pass of 32
rows or more. It counts what crosses its link, and can take the time that a stated card would.

With `skips_arithmetic` it computes and stores no real numbers, so that a long prompt on a large
model is cheap. Every logit is then zero, and each token picks its experts uniformly at random. A
real model favours some experts, so its short passes upload fewer, and it hits a cache more often.
"""

import ctypes
import mmap
import os
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from foredraft.llama import library
from tests.support.memory_account import SOURCE

# Bytes and multiply-adds a second. With these, 15 GB of a 30B mixture's experts take 1.2 s to
# upload and a row takes 0.3 ms, which is what published prefill speeds of such a split imply.
MID_RANGE_CARD = {"link_rate": 12e9, "memory_rate": 360e9, "product_rate": 10e12}
COUNTERS = ("uploaded", "uploaded_experts", "uploaded_pageable", "downloaded", "splits", "waits")


class Card(ctypes.Structure):
    """Its settings, which may change at any time, and its counters. A rate of 0 takes no time.
    What is written into a tensor whose name holds `broken` arrives as zeros."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("memory", "skips_arithmetic")),
        *((name, ctypes.c_double) for name in MID_RANGE_CARD),
        ("broken", ctypes.c_char * 64),
        *((name, ctypes.c_int64) for name in ("allocated", *COUNTERS)),
    )

    def take_counts(self):
        """Those since the last call."""
        counts = {name: getattr(self, name) for name in COUNTERS}
        for name in COUNTERS:
            setattr(self, name, 0)
        return counts


@cache
def _compiled():
    """Returns the folder too, which lasts as long as something refers to it."""
    folder = tempfile.TemporaryDirectory()
    target = Path(folder.name, "libggml-simulated.so")
    headers = [f"-I{SOURCE / 'ggml' / each}" for each in ("include", "src")]
    libraries = [library.folder() / f"libggml-{name}.so" for name in ("cpu", "base")]
    command = ["cc", "-O1", "-shared", "-fPIC", *headers, Path(__file__).with_suffix(".c")]
    subprocess.run([*command, *libraries, "-o", target], check=True)
    return target, folder


@contextmanager
def gpu_for_children(memory, **settings):
    """Yields the `Card` that processes started within find, llama-server among them."""
    with tempfile.NamedTemporaryFile() as file:
        os.write(file.fileno(), bytes(Card(int(memory), **settings)))
        variables = {"GGML_BACKEND_PATH": str(_compiled()[0]), "FOREDRAFT_SIMULATED_GPU": file.name}
        with patch.dict(os.environ, variables):
            yield Card.from_buffer(mmap.mmap(file.fileno(), 0))


@contextmanager
def simulated_gpu(memory, **settings):
    """The same for this process too. Close its models and contexts within."""
    library.initialize()
    with gpu_for_children(memory, **settings) as card:
        start = ctypes.CDLL(_compiled()[0]).ggml_backend_init
        start.restype = ctypes.c_void_p
        library.call("backend_register", registration := start())
        try:
            yield card
        finally:
            library.call("backend_unload", registration)
