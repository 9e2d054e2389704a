"""What the system says of its GPUs, and how its user compiles llama.cpp for one."""

import os
import sys
from pathlib import Path

_NODES = {"/dev/nvidia0": "cuda", "/dev/kfd": "rocm", "/dev/dri/renderD128": "vulkan"}
_DRIVERS = {"nvcuda.dll": "cuda", "vulkan-1.dll": "vulkan"}
_PCI = Path("/sys/bus/pci/devices")


def gpu_backend_hint() -> str | None:
    """The back end to build for the machine's GPU, if it seems to have one."""
    if sys.platform == "darwin":
        return "metal" if os.uname().machine == "arm64" else None
    if sys.platform == "win32":
        system = Path(os.environ.get("SYSTEMROOT", ""), "System32")
        return next((name for driver, name in _DRIVERS.items() if (system / driver).exists()), None)
    return next((name for node, name in _NODES.items() if Path(node).exists()), None)


def dedicated_gpu_memory(pci_id: str) -> int | None:
    """What is free of the memory that the firmware set aside for an AMD GPU. None if unknown."""
    try:
        total, used = (
            int((_PCI / pci_id / f"mem_info_vram_{name}").read_text()) for name in ("total", "used")
        )
    except (OSError, ValueError):
        return None
    return total - used


def compile_command(backend: str | None = None) -> str:
    """To be run in a checkout. Windows has no make."""
    if sys.platform == "win32":
        return r"py scripts\install.py --test-tools" + (f" --backend {backend}" if backend else "")
    return "make install" + (f" BACKEND={backend}" if backend else "")
