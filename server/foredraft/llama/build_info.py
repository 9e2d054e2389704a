"""What this build of llama.cpp can do on this machine. Ask in a process that may crash."""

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
    folder = Path(llama_cpp.llama_cpp._lib._name).parent
    devices, status = list_devices(), kernels.activate()
    return {
        "version": llama_cpp.__version__,
        "cpu_features": re.findall(r"(\w+) = 1", cpu),
        "images": (folder / platform.shared_library_name("mtmd")).exists(),
        "rpc": (folder / platform.shared_library_name("ggml-rpc")).exists(),
        "devices": [
            f"{each.name}: {each.description}, {each.free_bytes / 1e9:.1f} GB free"
            for each in devices
        ],
        "accelerators": [each.name for each in choose_devices(None, devices, "device")],
        "kernels": status.name,
        "kernels_reason": status.reason,
    }
