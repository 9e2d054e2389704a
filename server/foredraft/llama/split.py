"""How a model's tensors are divided among its devices and the CPU."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp
import numpy as np

from foredraft.contracts.recipe import SplitMode
from foredraft.llama.devices import Device
from foredraft.llama.library import call, call_for_text
from foredraft.llama.pinned.structs import llama_model_tensor_buft_override as buft_override


@dataclass(frozen=True)
class Override:
    """Tensors whose names match go to this device, whichever holds their layer."""

    pattern: str
    # None: the CPU.
    device: Device | None = None


NO_TENSOR = Override("^$")


@dataclass(frozen=True)
class Split:
    # For each device, as llama.cpp's tensor_split.
    shares: tuple[float, ...] = ()
    mode: SplitMode = "layer"
    # The first that matches decides.
    overrides: tuple[Override, ...] = ()

    def fill(self, params: llama_cpp.llama_model_params, devices: Sequence[Device]) -> object:
        """Returns the arrays that `params` now points to."""
        handles = (ctypes.c_void_p * (len(devices) + 1))(*(device.handle for device in devices))
        shares = (ctypes.c_float * max(len(devices), llama_cpp.llama_max_devices()))(*self.shares)
        overrides = (buft_override * (len(self.overrides) + 1))(
            *(buft_override(o.pattern.encode(), buffer_type(o.device)) for o in self.overrides)
        )
        params.devices = ctypes.addressof(handles)  # type: ignore[assignment]
        params.tensor_split = shares
        mode = self.mode if devices else "layer"
        params.split_mode = getattr(llama_cpp, f"LLAMA_SPLIT_MODE_{mode.upper()}")
        if self.overrides:
            params.tensor_buft_overrides = ctypes.addressof(overrides)  # type: ignore[assignment]
        return handles, shares, overrides


BY_FREE_MEMORY = Split()


def buffer_type(device: Device | None) -> int:
    """Given the CPU's, llama.cpp still chooses among the CPU's other buffer types."""
    if device is None:
        return int(call("backend_cpu_buffer_type"))
    return int(call("backend_dev_buffer_type", device.handle))


def buffer_name(device: Device) -> str:
    """What llama.cpp's -ot calls the device."""
    return call_for_text("backend_buft_name", buffer_type(device))


def layer_devices(layers: int, gpu_layers: int, shares: Sequence[float]) -> list[int | None]:
    """For each layer, the output layer last: its device's index, or None for the CPU.

    It rounds as llama.cpp does, in single precision.
    """
    offloaded = min(gpu_layers, layers) if any(shares) else 0
    if not offloaded:
        return [None] * layers
    ends = np.cumsum(shares, dtype=np.float32)
    places = np.arange(offloaded, dtype=np.float32) / np.float32(offloaded)
    indices = np.searchsorted(ends / ends[-1], places, side="right")
    return [*[None] * (layers - offloaded), *map(int, indices)]
