"""The CPU threads of a context. Without OpenMP or a pool, ggml makes new ones for every graph."""

import ctypes
from functools import cache
from typing import Any

import llama_cpp

from foredraft.llama import library
from foredraft.llama.pinned.structs import ggml_threadpool_params

# An idle thread spins for this many times 131,072 rounds before it sleeps, about as OpenMP's do.
# That spans a GPU's part of a layer. ggml's default would keep the cores busy long after an answer.
_POLL = 2


def attach(context: llama_cpp.llama_context_p, threads: int, batch_threads: int) -> None:
    """A process's contexts share the pools, so they must take turns."""
    if not has_openmp():
        _attach()(context, _pool(threads), _pool(batch_threads))


@cache
def has_openmp() -> bool:
    return b"OPENMP = 1" in llama_cpp.llama_print_system_info()


@cache
def _attach() -> Any:
    return library.ggml("llama_attach_threadpool", None, *[ctypes.c_void_p] * 3)


@cache
def _pool(threads: int) -> int:
    """One for each count, since a pool's spare threads would spin too. None is ever freed: a
    context keeps pointing to the last that it used."""
    params = ggml_threadpool_params(n_threads=threads, poll=_POLL, paused=True)
    return int(library.call("threadpool_new", ctypes.byref(params)))
