"""The compiled library, behind typed calls."""

import ctypes
import sys
from pathlib import Path

import llama_cpp

from foredraft.llama import library
from foredraft.llama.kernels.build import ggml_functions
from foredraft.llama.kernels.graph import ggml_version
from foredraft.llama.pinned.facts import BINDINGS_VERSION, GGML_VERSION
from foredraft.platform import libraries

VARIANTS = ("avx512-vnni", "avx2", "neon-i8mm", "neon-dotprod")


class UnavailableError(Exception):
    """The kernels cannot be used. The message says why."""


def _load_beside_ggml(path: Path) -> ctypes.CDLL:
    """The kernels find ggml as libllama links it: the bindings' libggml is a second copy."""
    for each in library.libraries():
        libraries.share_symbols(each)
    kernels = ctypes.CDLL(str(path))
    for name in ggml_functions() if sys.platform == "win32" else ():
        address = ctypes.cast(library.ggml(name, None), ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(kernels, f"to_{name}").value = address
    return kernels


class Library:
    """The kernels, loaded beside a llama.cpp that they match."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.exists():
            raise UnavailableError(
                "not built: reinstall Foredraft with `pip install -v` to see why"
            )
        if llama_cpp.__version__ != BINDINGS_VERSION:
            raise UnavailableError(
                f"written for llama-cpp-python {BINDINGS_VERSION}, not {llama_cpp.__version__}"
            )
        try:
            if ggml_version() != GGML_VERSION:
                raise UnavailableError(f"written for ggml {GGML_VERSION}, not {ggml_version()}")
            self._c = _load_beside_ggml(path)
            self._c.foredraft_configure.restype = ctypes.c_void_p
            self._c.foredraft_take_variance.restype = ctypes.c_char_p
            self._c.foredraft_install.restype = self._c.foredraft_lock_weights.restype = None
            for name in ("can_run", "matches_ggml", "is_batch_invariant"):
                getattr(self._c, f"foredraft_{name}").restype = ctypes.c_bool
        except (OSError, AttributeError) as error:
            raise UnavailableError(f"cannot be loaded: {error}") from error
        if not self._c.foredraft_matches_ggml():
            raise UnavailableError("written for another build of llama.cpp")

    def variants(self) -> list[str]:
        """The variants that this CPU can run, fastest first."""
        return [name for name in VARIANTS if self._c.foredraft_can_run(name.encode())]

    def configure(self, variant: str, *, invariant: bool) -> int:
        """Choose how the kernels run from now on, and return their ggml device."""
        device: int | None = self._c.foredraft_configure(variant.encode(), invariant)
        if device is None:
            raise UnavailableError(f"this CPU cannot run {variant}")
        return device

    def install(self, ours: bool) -> None:
        """Give models that load from now on the configured device, or else the stock CPU."""
        self._c.foredraft_install(ours)

    def is_batch_invariant(self) -> bool:
        return bool(self._c.foredraft_is_batch_invariant())

    def take_variance(self) -> str | None:
        found: bytes | None = self._c.foredraft_take_variance()
        return found.decode() if found else None

    def lock_weights(self, locks: bool) -> None:
        """Whether weights that are repacked from now on are kept out of swap."""
        self._c.foredraft_lock_weights(locks)

    def set_pack_threads(self, threads: int) -> None:
        """The most threads that repack a tensor from now on."""
        self._c.foredraft_pack_threads(threads)

    def set_shortlist(self, panels: bytes, columns: int) -> None:
        """The caller keeps `panels`, of 32 bits each, until its next call. Empty lists all."""
        count = ctypes.c_int64(len(panels) // 4)
        self._c.foredraft_shortlist(panels, count, ctypes.c_int64(columns))

    def new_graph_pruner(self) -> "llama_cpp.llama_sampler_p":
        interface = self._c.foredraft_graph_pruner
        interface.restype = ctypes.POINTER(llama_cpp.llama_sampler_i)
        sampler: llama_cpp.llama_sampler_p = llama_cpp.llama_sampler_init(interface(), None)
        return sampler

    def want_rows(self, is_wanted: bytes) -> None:
        """The caller keeps `is_wanted` until its next call. An empty one wants every row."""
        self._c.foredraft_want_rows(is_wanted, ctypes.c_int64(len(is_wanted)))
