"""The devices that this build of llama.cpp can use, and their free memory."""

import ctypes
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama import library

Kind = Literal["cpu", "gpu", "igpu", "npu"]

# ggml_backend_dev_type. Its ACCEL devices help the CPU, and cannot hold a model on their own.
_KINDS: dict[int, Kind] = {0: "cpu", 1: "gpu", 2: "igpu"}
_GPU_NODES = {"/dev/nvidia0": "cuda", "/dev/kfd": "rocm", "/dev/dri/renderD128": "vulkan"}
# How the description of each of OpenVINO's devices starts.
_OPENVINO = "GGML_OPENVINO_DEVICE="
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    kind: Kind
    free_bytes: int
    total_bytes: int
    handle: int = 0


def declare_static_width(rows: int) -> None:
    """OpenVINO pads every pass of several tokens to this width. It reads the variable once, so
    call this before anything else starts llama.cpp."""
    os.environ["GGML_OPENVINO_PREFILL_CHUNK_SIZE"] = str(rows)


def list_devices() -> list[Device]:
    library.initialize()
    handle, size, text = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
    devices = []
    for index in range(library.ggml("ggml_backend_dev_count", size)()):
        device = library.ggml("ggml_backend_dev_get", handle, size)(index)
        name = library.ggml("ggml_backend_dev_name", text, handle)(device).decode()
        about = library.ggml("ggml_backend_dev_description", text, handle)(device).decode().strip()
        kind = kind_of(library.ggml("ggml_backend_dev_type", ctypes.c_int, handle)(device), about)
        if kind is None:
            continue
        free, total = size(), size()
        read_memory = library.ggml("ggml_backend_dev_memory", None, handle, handle, handle)
        read_memory(device, ctypes.addressof(free), ctypes.addressof(total))
        if kind == "cpu":
            # ggml reports all of the machine's memory as free.
            free.value = free_host_bytes()
        devices.append(Device(name, about, kind, free.value, total.value, device))
    return devices


def kind_of(ggml_type: int, description: str) -> Kind | None:
    """None for a device that cannot be given a model."""
    if not description.startswith(_OPENVINO):
        return _KINDS.get(ggml_type)
    if "(selected)" not in description:
        # It is listed only to show its name: a model put there would run on the selected one.
        return None
    forced = os.environ.get("GGML_OPENVINO_FORCE_STATIC", "").strip() not in ("", "0")
    return "npu" if forced or description.startswith(f"{_OPENVINO}NPU") else "gpu"


def choose_devices(wanted: str | None, devices: list[Device], key: str) -> list[Device]:
    """The devices to offload to, from names or kinds separated by commas. Empty means the CPU."""

    def of_kind(kind: str) -> list[Device]:
        return [device for device in devices if device.kind == kind]

    if wanted is None or wanted.strip().lower() == "auto":
        return of_kind("gpu") or of_kind("npu") or of_kind("igpu")
    chosen: list[Device] = []
    for part in wanted.split(","):
        name = part.strip().lower()
        found = [device for device in devices if device.name.lower() == name] or of_kind(name)
        if not found and name != "none":
            known = ", ".join(device.name for device in devices)
            raise ModelLoadError(
                f"{key} names '{part.strip()}', which this build of llama.cpp does not have. "
                f"Its devices are: {known}. `foredraft devices` lists them."
            )
        chosen += [device for device in found if device.kind != "cpu" and device not in chosen]
    return chosen


def unused_gpu_warning(devices: list[Device]) -> str | None:
    """Says so when the machine has a GPU that this build cannot drive."""
    if any(device.kind != "cpu" for device in devices):
        return None
    backend = next((name for node, name in _GPU_NODES.items() if Path(node).exists()), None)
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        backend = "metal"
    if backend is None:
        return None
    return (
        "A GPU sits unused, because llama.cpp was built for the CPU alone. "
        f"Rebuild with `make install BACKEND={backend}`."
    )


def free_host_bytes() -> int:
    """What the system has available, or less inside a container with a memory limit."""
    available: int = psutil.virtual_memory().available
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        stats = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, limit - int(stats["anon"]))
    except (OSError, ValueError, KeyError):
        return available
