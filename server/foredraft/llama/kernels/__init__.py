"""CPU kernels for verifying drafts, loaded into llama.cpp as a ggml back end."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from foredraft.llama.kernels import build, self_check
from foredraft.llama.kernels.native import VARIANTS, Library, UnavailableError

VARIANT_VARIABLE = "FOREDRAFT_KERNEL_VARIANT"
# The kernels compute the logits of this many neighbouring tokens together.
PANEL = 32


@dataclass(frozen=True)
class KernelStatus:
    """Which kernels run in this process, and why if they are the stock ones."""

    active: bool
    name: str
    reason: str | None


@dataclass(frozen=True)
class _Installed:
    library: Library
    variant: str
    invariant: bool


_installed: _Installed | None = None


def activate(*, invariant: bool = False) -> KernelStatus:
    """Choose the kernels. Call it after `llama_backend_init` and before any model loads.

    With `invariant` they run even where the stock ones are faster. Once they are active, another
    call only restarts `is_batch_invariant`, and can turn `invariant` on but not off.
    """
    global _installed
    if _installed:
        library, variant = _installed.library, _installed.variant
        invariant = invariant or _installed.invariant
    else:
        try:
            library, variant = _select_variant(needs_speed=not invariant)
        except UnavailableError as error:
            return KernelStatus(active=False, name="stock", reason=str(error))
    library.configure(variant, invariant=invariant)
    if not _installed:
        library.install(True)
    _installed = _Installed(library, variant, invariant)
    return KernelStatus(active=True, name=variant, reason=None)


def deactivate() -> None:
    """Puts the stock kernels back. No model may be loaded."""
    global _installed
    if _installed:
        _installed.library.install(False)
    _installed = None


def prepare_model_params(params: llama_cpp.llama_model_params) -> None:
    """Have the weights repacked as they load. Without this the kernels read ggml's layout."""
    if not _installed:
        return
    params.use_extra_bufts = True
    # A mapped file would stay resident beside the repacked weights.
    locked = (llama_cpp.LLAMA_LOAD_MODE_MLOCK, llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK)
    _installed.library.lock_weights(params.load_mode in locked)
    if params.load_mode in locked:
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_MLOCK
    elif params.load_mode != llama_cpp.LLAMA_LOAD_MODE_DIRECT_IO:
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE


def active_library() -> Library | None:
    return _installed.library if _installed else None


@contextmanager
def scoring_only(panels: NDArray[np.intp], vocabulary_size: int) -> Iterator[None]:
    """Within this, tokens outside the ascending `panels` get a logit of minus infinity.

    Where the kernels do not run the output layer, as on a GPU, every token is scored.
    """
    library = active_library()
    if library is None:
        yield
        return
    listed = panels.astype(np.int32).tobytes()
    library.set_shortlist(listed, vocabulary_size)
    try:
        yield
    finally:
        library.set_shortlist(b"", vocabulary_size)


@contextmanager
def computing_only(is_wanted: bytes) -> Iterator[None]:
    """Within this, a context with the graph pruner may skip the outputs of rows whose byte is 0."""
    library = active_library()
    if library is None:
        yield
        return
    library.want_rows(is_wanted)
    try:
        yield
    finally:
        library.want_rows(b"")


def is_batch_invariant() -> bool:
    """Whether a pass has run since `activate`, and none left a row-dependent node to stock."""
    return _installed is not None and _installed.library.is_batch_invariant()


def take_variance() -> str | None:
    """The first row-dependent node left to stock since the last call, as in "MUL_MAT with ..."."""
    return _installed.library.take_variance() if _installed else None


def _select_variant(*, needs_speed: bool) -> tuple[Library, str]:
    if reason := build.unsupported_platform():
        raise UnavailableError(reason)
    library = Library(build.LIBRARY)
    forced = os.environ.get(VARIANT_VARIABLE, "").strip().lower()
    if forced and forced not in VARIANTS:
        raise UnavailableError(f"{VARIANT_VARIABLE} is {forced!r}, not one of {VARIANTS}")
    if not library.variants():
        raise UnavailableError("this CPU lacks AVX2, or NEON's dot product")
    variant = forced or library.variants()[0]
    device = library.configure(variant, invariant=False)
    if fault := self_check.find_fault(device):
        raise UnavailableError(f"the self-check failed on {fault}")
    if needs_speed and not forced and (speedup := self_check.measure_speedup(device)) <= 1:
        raise UnavailableError(f"not faster on this CPU: {speedup:.2f} times the stock speed")
    return library, variant
