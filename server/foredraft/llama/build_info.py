"""What this build of llama.cpp can do on this machine. Ask in a process that may crash."""

import ctypes
import re
from pathlib import Path

import llama_cpp

from foredraft import platform
from foredraft.llama import kernels, library
from foredraft.llama.devices import choose_devices, list_devices


def build_info() -> dict[str, object]:
    """Plain values, which another process can read without loading llama.cpp."""
    library.initialize()
    cpu = llama_cpp.llama_print_system_info().decode().partition("CPU :")[2].split(" : ")[0]
    chosen = [Path(each._name).stem.partition("-cpu-")[2] for each in library.libraries()[1:]]
    registry = library.ggml("ggml_backend_reg_by_name", ctypes.c_void_p, ctypes.c_char_p)
    devices, status = list_devices(), kernels.activate()
    return {
        "version": llama_cpp.__version__,
        "cpu_features": re.findall(r"(\w+) = 1", cpu),
        "cpu_variant": "".join(chosen) or None,
        "images": (library.folder() / platform.shared_library_name("mtmd")).exists(),
        "rpc": bool(registry(b"RPC")),
        "devices": [
            f"{each.name}: {each.description}, {each.free_bytes / 1e9:.1f} GB free"
            for each in devices
        ],
        "accelerators": [each.name for each in choose_devices(None, devices, "device")],
        "kernels": status.name,
        "kernels_reason": status.reason,
    }
