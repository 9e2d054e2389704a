"""Shared libraries and their symbols."""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path


def shared_library_name(stem: str) -> str:
    """`ggml` is libggml.so, libggml.dylib or ggml.dll."""
    patterns = {"win32": "{}.dll", "darwin": "lib{}.dylib"}
    return patterns.get(sys.platform, "lib{}.so").format(stem)


def find_symbol(library: ctypes.CDLL, name: str, dependencies: Sequence[str] = ()) -> int | None:
    """The address of a symbol of `library`, or of a library that it links.

    Windows looks only in the library itself, so `dependencies` gives the stems of those beside it.
    """
    searched = [library]
    if sys.platform == "win32":
        beside = [Path(library._name).with_name(shared_library_name(stem)) for stem in dependencies]
        searched += [ctypes.CDLL(str(path)) for path in beside if path.exists()]
    for each in searched:
        if (symbol := getattr(each, name, None)) is not None:
            return ctypes.cast(symbol, ctypes.c_void_p).value
    return None


def return_freed_memory() -> None:
    """glibc keeps freed memory for the thread that used it, unless told otherwise."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
