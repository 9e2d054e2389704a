"""Whether weights of a given size would fit, for a model whose file is not here to plan with."""

from collections.abc import Sequence
from typing import Literal

from foredraft.contracts.placement import Placement
from foredraft.llama.devices import Device, choose_devices, list_devices
from foredraft.loading.fit.budget import Budget, reclaimed

Fit = Literal["gpu", "split", "cpu", "no"]


def on_this_machine(
    sizes: Sequence[int], evictable: Sequence[Placement], limit: int | None
) -> list[tuple[Fit, int]]:
    """Starts llama.cpp's back ends. What the `evictable` models hold counts as free."""
    present = reclaimed(list_devices(), evictable)
    return [estimate(size, present, limit) for size in sizes]


def estimate(size: int, present: list[Device], limit: int | None) -> tuple[Fit, int]:
    """Where the weights would go, and the bytes that would be left there for the context."""
    host = next(device for device in present if device.kind == "cpu")
    budget = Budget(tuple(choose_devices(None, present, "device")), host.free_bytes)
    on_gpus = sum(map(budget.room, budget.devices))
    shared = sum(min(budget.room(device), device.shared_bytes) for device in budget.devices)
    rooms: dict[Fit, int] = {
        "gpu": on_gpus,
        "split" if on_gpus else "cpu": on_gpus + max(0, budget.host_room - shared),
    }
    for fit, room in rooms.items():
        if (spare := min(room, room if limit is None else limit) - size) > 0:
            return fit, spare
    return "no", 0
