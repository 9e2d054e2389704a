"""Fits the context and the GPU layers to free memory."""

from collections.abc import Callable
from dataclasses import dataclass

from foredraft.contracts.errors import ModelLoadError

_GIBIBYTE = 1 << 30
# Left free on a GPU for its driver, and on the host for everything else.
_GPU_MARGIN, _HOST_MARGIN = _GIBIBYTE, _GIBIBYTE // 2
# A context that nobody asked for takes at most this share of the host's spare memory.
_HOST_SHARE = 0.6
# To keep every layer on the GPU the context shrinks this far, and after that layers move.
_COMFORTABLE_CONTEXT = 8192
_LEAST_CONTEXT = 256


@dataclass(frozen=True)
class MemoryEstimate:
    name: str
    weight_bytes: int
    # The output layer counts as one.
    layers: int
    trained_context: int
    context_bytes: Callable[[int], int]


@dataclass(frozen=True)
class Fit:
    context_size: int
    gpu_layers: int
    host_bytes: int
    gpu_bytes: int


def fit(
    estimate: MemoryEstimate,
    host_free: int,
    gpu_free: int | None,
    context_size: int | None,
    gpu_layers: int | None,
) -> Fit:
    """`gpu_free` is None without a GPU. What the recipe sets is kept, and the rest is fitted."""
    host_room, gpu_room = host_free - _HOST_MARGIN, max(0, (gpu_free or 0) - _GPU_MARGIN)
    wanted = context_size or estimate.trained_context

    def place(context: int, layers: int) -> Fit:
        total = estimate.weight_bytes + estimate.context_bytes(context)
        on_gpu = total * layers // estimate.layers
        return Fit(context, layers, total - on_gpu, on_gpu)

    if gpu_free is None:
        layers = 0
    elif gpu_layers is not None:
        layers = estimate.layers if gpu_layers < 0 else min(gpu_layers, estimate.layers)
    else:
        least = place(context_size or min(wanted, _COMFORTABLE_CONTEXT), estimate.layers)
        layers = min(estimate.layers, gpu_room * estimate.layers // least.gpu_bytes)

    host_weights = estimate.weight_bytes * (estimate.layers - layers) / estimate.layers
    modest_room = host_weights + _HOST_SHARE * (host_room - host_weights)
    low, high = 1, -(-wanted // _LEAST_CONTEXT)
    while context_size is None and low < high:
        # The whole context usually fits, so that is tried first.
        middle = high if high * _LEAST_CONTEXT >= wanted else (low + high + 1) // 2
        tried = place(middle * _LEAST_CONTEXT, layers)
        if tried.host_bytes <= modest_room and tried.gpu_bytes <= gpu_room:
            low = middle
        else:
            high = middle - 1
    chosen = place(context_size or min(wanted, low * _LEAST_CONTEXT), layers)
    # The recipe's own gpu_layers may use the margin too.
    if chosen.gpu_bytes > (gpu_free or 0):
        raise _too_little(estimate, chosen, "GPU memory", chosen.gpu_bytes, gpu_free or 0)
    if chosen.host_bytes > host_room:
        raise _too_little(estimate, chosen, "memory", chosen.host_bytes + _HOST_MARGIN, host_free)
    return chosen


def _too_little(
    estimate: MemoryEstimate, chosen: Fit, what: str, needed: int, free: int
) -> ModelLoadError:
    fixes = ["Free some memory", "use a smaller quantization"]
    if chosen.context_size > _LEAST_CONTEXT:
        fixes.append("lower ctx_size")
    if chosen.gpu_layers:
        fixes.append("change gpu_layers")
    return ModelLoadError(
        f"Too little {what} for {estimate.name}: with a context of {chosen.context_size} tokens it "
        f"needs {needed / _GIBIBYTE:.1f} GiB, and {free / _GIBIBYTE:.1f} GiB is free. "
        f"{', or '.join(fixes)}."
    )
