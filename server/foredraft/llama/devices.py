"""The devices that this build of llama.cpp can use, and their free memory."""

import ctypes
import os
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Literal

import llama_cpp
import psutil

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama import kernels, library
from foredraft.llama.library import call, call_for_text
from foredraft.llama.pinned import facts, structs
from foredraft.llama.uploads import uploads_experts
from foredraft.platform import gpus, libraries, memory

Kind = Literal["cpu", "gpu", "igpu", "npu"]

# ggml's ACCEL devices help the CPU, and cannot hold a model on their own.
_KINDS: dict[int, Kind] = {
    facts.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
    facts.GGML_BACKEND_DEVICE_TYPE_GPU: "gpu",
    facts.GGML_BACKEND_DEVICE_TYPE_IGPU: "igpu",
}
# How the description of each of OpenVINO's devices starts.
_OPENVINO = "GGML_OPENVINO_DEVICE="
_CONNECT_SECONDS = 10.0


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    kind: Kind
    free_bytes: int
    total_bytes: int
    handle: int = 0
    # ggml's name for its back end: CUDA, ROCm, MTL, Vulkan, RPC and so on.
    backend: str = ""
    # The part of `free_bytes` that is the host's memory too.
    shared_bytes: int = 0
    # The same for one card under every back end. Empty where the driver does not say.
    pci_id: str = ""
    # Whether it computes the CPU's experts in wide passes, after sending them over a bus.
    uploads_experts: bool = False

    @property
    def idle_cells_are_free(self) -> bool:
        """Whether its flash attention reads only a sequence's own KV cells. CUDA's does so from
        Turing on. An RPC server does not say what it runs."""
        return self.backend in ("CPU", "CUDA", "MTL")

    @property
    def picks_candidates(self) -> bool:
        """Whether to fetch only a row's top candidates from it. In shared memory whole rows cost
        nothing, and Vulkan's top-k sampling corrupts the heap on Mesa's software device."""
        return not self.shared_bytes and self.backend != "Vulkan"

    @property
    def captures_graphs(self) -> bool:
        return self.backend in ("CUDA", "ROCm")

    def is_same_card(self, other: "Device") -> bool:
        """Under another back end. Integrated GPUs do not always have an id, and come singly."""
        if self.backend == other.backend:
            return False
        if self.pci_id and other.pci_id:
            return self.pci_id == other.pci_id
        return self.kind == other.kind == "igpu"


def declare_static_width(rows: int) -> None:
    """OpenVINO pads every pass of several tokens to this width. It reads the variable once, so
    call this before anything else starts llama.cpp."""
    os.environ["GGML_OPENVINO_PREFILL_CHUNK_SIZE"] = str(rows)


def list_devices(rpc_servers: Sequence[str] = ()) -> list[Device]:
    """The servers' devices come first, as in llama.cpp, so that the output layer stays local."""
    library.initialize()
    remote = [device for server in dict.fromkeys(rpc_servers) for device in _connect(server)]
    count = call("backend_dev_count", returns=ctypes.c_size_t)
    local = (_describe(call("backend_dev_get", index)) for index in range(count))
    # ggml numbers remote devices over the life of the process, and a recipe by its own list.
    named = [replace(device, name=f"RPC{number}") for number, device in enumerate(remote)]
    return [*named, *filter(None, local)]


def _describe(device: int) -> Device | None:
    found = structs.ggml_backend_dev_props()
    call("backend_dev_get_props", device, ctypes.byref(found))
    about = found.description.decode(errors="replace").strip()
    kind = kind_of(found.type, about)
    if kind is None:
        return None
    backend = call_for_text("backend_reg_name", call("backend_dev_backend_reg", device))
    # ggml reports all of the machine's memory as the CPU's free memory.
    free = memory.available_memory() if kind == "cpu" else found.memory_free
    described = Device(found.name.decode(), about, kind, free, found.memory_total, device, backend)
    pci_id = (found.device_id or b"").decode()
    shared = shared_bytes(described, pci_id)
    uploads = not shared and uploads_experts(device)
    return replace(described, shared_bytes=shared, pci_id=pci_id, uploads_experts=uploads)


def shared_bytes(device: Device, pci_id: str) -> int:
    """An integrated GPU may also have memory of its own, which the firmware hid from the host."""
    apple = device.backend == "MTL" and device.description.startswith("Apple")
    if device.kind != "igpu" and not apple:
        return 0
    own = gpus.dedicated_gpu_memory(pci_id) if pci_id else None
    if own is None:
        own = max(0, device.total_bytes - psutil.virtual_memory().total)
    return max(0, device.free_bytes - own)


def _connect(server: str) -> list[Device]:
    """The devices are not registered with ggml, so only a model that is given them uses them."""
    backend = call("backend_reg_by_name", b"RPC")
    if not backend:
        raise ModelLoadError(
            "rpc_servers needs ggml's RPC back end, and llama.cpp was built without it. "
            f"Build it again with `{gpus.compile_command()}`."
        )
    address = call("backend_reg_get_proc_address", backend, b"ggml_backend_rpc_add_server")
    add_server = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(address)
    devices: list[Device | None] = []
    given_up = threading.Event()

    def ask() -> None:
        # ggml aborts the process if a server goes away in mid-question, so ask none in vain.
        if (registry := add_server(server.encode())) and not given_up.is_set():
            for index in range(call("backend_reg_dev_count", registry, returns=ctypes.c_size_t)):
                devices.append(_describe(call("backend_reg_dev_get", registry, index)))

    # ggml would wait for ever.
    asking = threading.Thread(target=ask, daemon=True)
    library.take_errors()
    asking.start()
    asking.join(_CONNECT_SECONDS)
    if asking.is_alive():
        given_up.set()
        raise ModelLoadError(
            f"The RPC server {server} did not answer within {_CONNECT_SECONDS:g} s. It serves "
            "one client at a time, so unload any other model that uses it."
        )
    if not devices:
        raise ModelLoadError(
            f"Cannot use the RPC server {server}: {library.take_errors()}. Check that "
            "rpc-server runs there, built from the same llama.cpp."
        )
    return list(filter(None, devices))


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
        return _each_card_once([device for device in devices if device.kind == kind])

    if wanted is None or wanted.strip().lower() == "auto":
        remote = [device for device in devices if device.backend == "RPC"]
        local = [device for device in of_kind("gpu") if device not in remote]
        return remote + (local or of_kind("npu") or of_kind("igpu"))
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
    check_one_back_end_per_card(chosen, key)
    return chosen


def _each_card_once(devices: list[Device]) -> list[Device]:
    """A build with several back ends lists a card under each. ggml lists the vendor's first."""
    kept: list[Device] = []
    for device in devices:
        if not any(device.is_same_card(other) for other in kept):
            kept.append(device)
    return kept


def check_one_back_end_per_card(devices: Sequence[Device], key: str) -> None:
    """Each would report the card's memory as its own."""
    for first, second in combinations(devices, 2):
        if first.is_same_card(second):
            raise ModelLoadError(
                f"{key} would use one card twice, as {first.name} and as {second.name}. "
                "Use the same name for it throughout."
            )


def unused_gpu_warning(devices: list[Device]) -> str | None:
    """Says so when the machine has a GPU that this build cannot drive."""
    if any(device.kind != "cpu" and device.backend != "RPC" for device in devices):
        return None
    backend = gpus.gpu_backend_hint()
    if backend is None:
        return None
    return (
        "A GPU sits unused, because llama.cpp was built for the CPU alone. "
        f"Rebuild with `{gpus.compile_command(backend)}`."
    )


def build_info() -> dict[str, object]:
    """What this build can do on this machine, in plain values. Ask in a process that may crash."""
    library.initialize()
    cpu = llama_cpp.llama_print_system_info().decode().partition("CPU :")[2].split(" : ")[0]
    chosen = [Path(each._name).stem.partition("-cpu-")[2] for each in library.libraries()[1:]]
    devices, status = list_devices(), kernels.activate()
    return {
        "version": llama_cpp.__version__,
        "cpu_features": re.findall(r"(\w+) = 1", cpu),
        "cpu_variant": "".join(chosen) or None,
        "images": (library.folder() / libraries.shared_library_name("mtmd")).exists(),
        "rpc": bool(call("backend_reg_by_name", b"RPC")),
        "devices": [
            f"{each.name}: {each.description}, {each.free_bytes / 1e9:.1f} GB free"
            for each in devices
        ],
        "device_names": [each.name for each in devices],
        "accelerators": [each.name for each in choose_devices(None, devices, "device")],
        "kernels": status.name,
        "kernels_reason": status.reason,
    }
