"""Starts llama.cpp, and keeps its log so that a failed call can name its cause."""

import ctypes
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.llama.pinned import facts
from foredraft.platform.libraries import find_symbol, library_at
from foredraft.platform.topology import interleave_memory

_log = logging.getLogger("foredraft.llama")

_GGML_LIBRARIES = ("ggml", "ggml-base", "ggml-cpu")

_errors: deque[str] = deque(maxlen=4)
_listeners: list[Callable[[str], None]] = []
_libraries: list[ctypes.CDLL] = [llama_cpp.llama_cpp._lib]


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def on_log(level: int, text: bytes, _user_data: ctypes.c_void_p) -> None:
    line = text.decode(errors="replace").strip()
    # The bindings' own map of levels is shifted, and reports errors as debug output.
    if not line or level == facts.GGML_LOG_LEVEL_CONT:
        return
    if level == facts.GGML_LOG_LEVEL_ERROR:
        _errors.append(line)
    for listener in _listeners:
        listener(line)
    _log.debug("%s", line)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Passes on the lines that llama.cpp logs within the block, so load models from one thread."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@cache
def initialize() -> None:
    # Before ggml starts its threads, which inherit it.
    try:
        interleave_memory()
    except OSError as error:
        _log.warning("Weights may all lie in one socket's memory. Interleaving failed: %s", error)
    llama_cpp.llama_log_set(on_log, ctypes.c_void_p())
    if not call("backend_reg_count"):
        _load_backends()
    llama_cpp.llama_backend_init()
    # ggml reads this variable only in a build like `make dist`'s, and says nothing if it fails.
    path = os.environ.get("GGML_BACKEND_PATH")
    if path and not call("backend_load", os.fsencode(path)):
        raise ModelLoadError(f"Cannot load GGML_BACKEND_PATH, {path}: {take_errors()}")


def folder() -> Path:
    return Path(llama_cpp.llama_cpp._lib._name).parent


def _load_backends() -> None:
    """For a build whose back ends are libraries. ggml takes the best that this machine can run.

    Left to itself, it would look for them beside Python, and in the working folder.
    """
    call("backend_load_all_from_path", os.fsencode(folder()))
    registry = call("backend_reg_by_name", b"CPU")
    if not registry:
        raise ModelLoadError(f"No CPU back end of llama.cpp in {folder()} loads. Install it again.")
    _libraries.append(library_at(registry))


def libraries() -> list[ctypes.CDLL]:
    """libllama, and then the CPU back end if it was chosen at run time."""
    initialize()
    return list(_libraries)


def take_errors() -> str:
    """The errors logged since the last call."""
    text = "; ".join(_errors) or "llama.cpp gave no reason"
    _errors.clear()
    return text


def check(status: int, action: str) -> None:
    if status:
        raise ModelFailedError(f"llama.cpp failed to {action} ({status}): {take_errors()}")


def load_model(path: Path, params: llama_cpp.llama_model_params) -> llama_cpp.llama_model_p:
    _errors.clear()
    model: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(
        os.fsencode(path), params
    )
    if model is None:
        raise ModelLoadError(f"Cannot load {path}: {take_errors()}")
    return model


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """A ggml function that the bindings leave out.

    It is found through libllama: the bindings' own handle on libggml is a second copy.
    """
    for each in _libraries:
        if address := find_symbol(each, name, _GGML_LIBRARIES):
            return ctypes.CFUNCTYPE(result, *arguments)(address)
    raise AttributeError(f"llama.cpp has no function {name}")


def call(name: str, *arguments: Any, returns: Any = ctypes.c_void_p) -> Any:
    """Call `ggml_<name>`. Bare integers go as 64 bits, which suits any integer or pointer."""
    return _function(name, returns)(*map(_to_c, arguments))


@cache
def _function(name: str, returns: Any) -> Any:
    return ggml(f"ggml_{name}", returns)


def _to_c(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.ctypes
    if isinstance(value, float):
        return ctypes.c_float(value)
    return ctypes.c_int64(value) if isinstance(value, int) else value


def call_for_text(name: str, *arguments: Any) -> str:
    return str(call(name, *arguments, returns=ctypes.c_char_p).decode())


def floats(pointer: Any, rows: int, width: int) -> NDArray[np.float32]:
    """A view of llama.cpp's own buffer."""
    return _floats_at(ctypes.addressof(pointer.contents), rows, width)


@lru_cache(maxsize=64)
def _floats_at(address: int, rows: int, width: int) -> NDArray[np.float32]:
    """A step asks for several, each time after a pass has emptied the CPU's caches."""
    buffer = (ctypes.c_float * (rows * width)).from_address(address)
    return np.frombuffer(memoryview(buffer), np.float32).reshape(rows, width)
