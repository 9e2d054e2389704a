"""What a model and a context take on each device. It is the same for a dry run."""

import ctypes
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import TensorInfo, read_model_header
from foredraft.llama import kernels
from foredraft.llama.devices import Device
from foredraft.llama.kernels.graph import Graph, cache_overhead, can_multiply, stock_device
from foredraft.llama.library import call, call_for_text
from foredraft.llama.model import LlamaModel
from foredraft.llama.pinned import facts, load_log
from foredraft.llama.split import buffer_name, buffer_type

HOST = "CPU"


@dataclass(frozen=True)
class Usage:
    """Bytes on one device."""

    weights: int = 0
    cache: int = 0
    compute: int = 0
    expert_cache: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute + self.expert_cache

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Context(Protocol):
    model: LlamaModel
    # What llama.cpp logged as it made the context.
    log: list[str]


def memory_breakdown(context: Context, devices: Sequence[Device]) -> dict[str, Usage]:
    """By the name of each of `devices`, and `HOST` for the rest, with the model's weights."""
    places = {
        place: device
        for device in devices
        if not call("backend_buft_is_host", buffer_type(device), returns=ctypes.c_bool)
        # ggml numbers all the RPC devices of a process, and `Device.name` those of one recipe.
        for place in (call_for_text("backend_dev_name", device.handle), buffer_name(device))
    }
    cpu = call("backend_dev_by_type", facts.GGML_BACKEND_DEVICE_TYPE_CPU)
    overheads = {role: cache_overhead(cpu, role) for role in "kv"}
    usage = dict.fromkeys([*(device.name for device in devices), HOST], Usage())
    for kind, sizes in (
        ("weights", _weight_bytes(context.model, places)),
        ("cache", load_log.cache_bytes([*context.model.log, *context.log], overheads)),
        ("compute", load_log.compute_bytes(context.log)),
        ("expert_cache", load_log.expert_cache_bytes(context.log)),
    ):
        for place, size in sizes.items():
            usage[places[place].name if place in places else HOST] += Usage(**{kind: size})
    return usage


def _weight_bytes(model: LlamaModel, places: Mapping[str, Device]) -> Counter[str]:
    tensors = _tensors(model.path, model.path.stat().st_mtime_ns)
    sizes: Counter[str] = Counter()
    counted = set()
    for name, place in load_log.weights(model.log, tensors):
        tensor, device = tensors[name], places.get(place)
        # llama.cpp leaves a matrix to the CPU if its device lacks the type.
        held = device and (len(tensor.shape) == 1 or _supports(device.handle, tensor.ggml_type))
        home = place if held else HOST
        if (name, home) not in counted or (home == HOST and _is_copied(model, tensor)):
            sizes[home] += tensor.size
        counted.add((name, home))
    if not sizes:
        raise ModelLoadError(
            f"Cannot tell from llama.cpp's log what {model.path.name} takes. Install "
            f"llama-cpp-python {facts.BINDINGS_VERSION}, which Foredraft is written for."
        )
    return sizes


@lru_cache(maxsize=4)
def _tensors(path: Path, _modified: int) -> dict[str, TensorInfo]:
    return read_model_header(path).tensors


@lru_cache
def _supports(device: int, kind: int) -> bool:
    return can_multiply(device, kind, (512, 512))


def _is_copied(model: LlamaModel, embeddings: TensorInfo) -> bool:
    """Whether a tied output layer on the CPU is a second copy. Ours look rows up in the repacked
    one, which the stock kernels cannot."""
    if kernels.active_library() or not model.repacks:
        return False
    with Graph(stock_device()) as graph:
        width, tokens = embeddings.shape
        # A few rows, which divide into blocks as all of them do.
        return bool(graph.repacking_buffer_type(embeddings.ggml_type, (64 + tokens % 64, width)))
