"""Starts llama.cpp, and keeps its log so that a failed call can name its cause."""

import ctypes
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from foredraft import platform
from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.pinned import facts

_log = logging.getLogger("foredraft.llama")

_GGML_LIBRARIES = ("ggml", "ggml-base", "ggml-cpu")

_errors: deque[str] = deque(maxlen=4)
_recordings: list[list[str]] = []
_libraries: list[ctypes.CDLL] = [llama_cpp.llama_cpp._lib]


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def on_log(level: int, text: bytes, _user_data: ctypes.c_void_p) -> None:
    line = text.decode(errors="replace").strip()
    # The bindings' own map of levels is shifted, and reports errors as debug output.
    if not line or level == facts.GGML_LOG_LEVEL_CONT:
        return
    if level == facts.GGML_LOG_LEVEL_ERROR:
        _errors.append(line)
    for recording in _recordings:
        recording.append(line)
    _log.debug("%s", line)


@contextmanager
def recorded_log() -> Iterator[list[str]]:
    """The lines that llama.cpp logs within the block. Load models from one thread."""
    _recordings.append(lines := [])
    try:
        yield lines
    finally:
        _recordings.pop()


@cache
def initialize() -> None:
    llama_cpp.llama_log_set(on_log, ctypes.c_void_p())
    if not ggml("ggml_backend_reg_count", ctypes.c_size_t)():
        _load_backends()
    llama_cpp.llama_backend_init()
    # ggml reads this variable only in a build like `make dist`'s, and says nothing if it fails.
    path = os.environ.get("GGML_BACKEND_PATH")
    if path and not ggml("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(path)):
        raise ModelLoadError(f"Cannot load GGML_BACKEND_PATH, {path}: {take_errors()}")


def folder() -> Path:
    return Path(llama_cpp.llama_cpp._lib._name).parent


def _load_backends() -> None:
    """For a build whose back ends are libraries. ggml takes the best that this machine can run.

    Left to itself, it would look for them beside Python, and in the working folder.
    """
    ggml("ggml_backend_load_all_from_path", None, ctypes.c_char_p)(os.fsencode(folder()))
    registry = ggml("ggml_backend_reg_by_name", ctypes.c_void_p, ctypes.c_char_p)(b"CPU")
    if not registry:
        raise ModelLoadError(f"No CPU back end of llama.cpp in {folder()} loads. Install it again.")
    _libraries.append(platform.library_at(registry))


def libraries() -> list[ctypes.CDLL]:
    """libllama, and then the CPU back end if it was chosen at run time."""
    initialize()
    return list(_libraries)


def take_errors() -> str:
    """The errors logged since the last call."""
    text = "; ".join(_errors) or "llama.cpp gave no reason"
    _errors.clear()
    return text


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
        if address := platform.find_symbol(each, name, _GGML_LIBRARIES):
            return ctypes.CFUNCTYPE(result, *arguments)(address)
    raise AttributeError(f"llama.cpp has no function {name}")


def floats(pointer: Any, rows: int, width: int) -> NDArray[np.float32]:
    """A view of llama.cpp's own buffer."""
    buffer = (ctypes.c_float * (rows * width)).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(buffer), np.float32).reshape(rows, width)
