"""Shared libraries and their symbols."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_BY_ADDRESS, _LONGEST_PATH = 0x4, 32768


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


def library_at(address: int) -> ctypes.CDLL:
    """The loaded library that holds `address`. It stays loaded from then on."""
    if sys.platform == "win32":
        kernel, module = ctypes.WinDLL("kernel32"), ctypes.c_void_p()
        path = ctypes.create_unicode_buffer(_LONGEST_PATH)
        if kernel.GetModuleHandleExW(_BY_ADDRESS, ctypes.c_void_p(address), ctypes.byref(module)):
            kernel.GetModuleFileNameW(module, path, len(path))
            return ctypes.CDLL(path.value, handle=module.value)
    else:
        # Dl_info, which begins with the library's path.
        found = (ctypes.c_char_p * 4)()
        if ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found):
            return ctypes.CDLL(os.fsdecode(found[0] or b""))
    raise OSError(f"no library holds the address {address:#x}")


def share_symbols(library: ctypes.CDLL) -> None:
    """Lets libraries that load later find their undefined symbols in it, and in those it links."""
    ctypes.CDLL(library._name, ctypes.RTLD_GLOBAL)


def load_cuda_runtime(package: str) -> None:
    """If `package` has ggml's CUDA back end, loads what the system lacks from NVIDIA's wheels.

    Their folders are on no search path, but a library that is loaded already is found by its name.
    """
    if not _files_of(package, "lib/*ggml-cuda*"):
        return
    for stem in ("cudart", "cublasLt", "cublas"):
        pattern = f"**/{stem}64_*.dll" if sys.platform == "win32" else f"*/lib/lib{stem}.so.*"
        for file in _files_of("nvidia", pattern):
            # If neither loads, the back end's own failure names the library.
            for name in (file.name, str(file)):
                with suppress(OSError):
                    ctypes.CDLL(name)
                    break


def _files_of(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return [file for folder in folders for file in Path(folder).glob(pattern)]


def return_freed_memory() -> None:
    """glibc keeps freed memory for the thread that used it, unless told otherwise."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
