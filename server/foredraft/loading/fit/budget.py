"""The memory that a load may use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from foredraft.contracts.placement import Placement
from foredraft.llama.breakdown import HOST, Usage
from foredraft.llama.devices import Device

GIBIBYTE = 1 << 30
# Left free on each device for its driver, and on the host for everything else.
GPU_MARGIN, HOST_MARGIN = GIBIBYTE, GIBIBYTE // 2
# Where weights are paged in from the file, this share of the host's memory is left to their pages.
_PAGE_CACHE_SHARE = 0.25
# A context longer than the recipe needs takes at most this share of what the weights leave free.
_HOST_SHARE = 0.6

_UNLIMITED = 1 << 60

Footprint = Mapping[str, Usage]


@dataclass(frozen=True)
class Budget:
    """Each `*_slack` gives the bytes to spare: negative where the footprint is too large."""

    devices: tuple[Device, ...]
    host_free: int
    margin: int = GPU_MARGIN
    # For all devices together, paged weights included.
    limit: int = _UNLIMITED

    @property
    def host_room(self) -> int:
        return self.host_free - HOST_MARGIN

    def room(self, device: Device) -> int:
        return max(0, device.free_bytes - self.margin)

    def device_slack(self, footprint: Footprint) -> int:
        used = [(device, footprint.get(device.name, Usage()).total) for device in self.devices]
        return min((self.room(device) - size for device, size in used if size), default=_UNLIMITED)

    def host_bytes(self, footprint: Footprint, *, paged: bool = False) -> int:
        """With what integrated GPUs take from the host, once their own memory is full."""
        used = footprint[HOST].total - (footprint[HOST].weights if paged else 0)
        for device in self.devices:
            if device.shared_bytes:
                own = device.free_bytes - device.shared_bytes
                used += max(0, footprint.get(device.name, Usage()).total - own)
        return used

    def limit_slack(self, footprint: Footprint) -> int:
        return self.limit - sum(use.total for use in footprint.values())

    def host_slack(self, footprint: Footprint) -> int:
        return min(self.host_room - self.host_bytes(footprint), self.limit_slack(footprint))

    def paged_slack(self, footprint: Footprint) -> int:
        room = int(self.host_room * (1 - _PAGE_CACHE_SHARE))
        return min(room - self.host_bytes(footprint, paged=True), self.limit_slack(footprint))

    def modest_slack(self, footprint: Footprint) -> int:
        weights = self.host_bytes({name: Usage(use.weights) for name, use in footprint.items()})
        room = weights + int(_HOST_SHARE * (self.host_room - weights))
        kept = (1 - _HOST_SHARE) * (self.limit - sum(use.weights for use in footprint.values()))
        within_limit = self.limit_slack(footprint) - int(kept)
        return min(room - self.host_bytes(footprint), self.device_slack(footprint), within_limit)


def with_known_memory(devices: Sequence[Device], host_free: int) -> list[Device]:
    """A device that reports no memory, as NPUs may, is taken to use the host's."""
    return [
        device
        if device.total_bytes
        else replace(device, free_bytes=host_free, shared_bytes=host_free)
        for device in devices
    ]


def reclaimed(devices: Sequence[Device], models: Sequence[Placement]) -> list[Device]:
    """The devices as they would be with these running models unloaded."""
    return reduce(_without, models, list(devices))


def _without(devices: list[Device], running: Placement) -> list[Device]:
    freed = {use.name: use.used_bytes for use in running.devices}
    shared = {use.name for use in running.devices if use.shares_host_memory}
    if running.paged:
        # Its pages count as free already.
        freed[HOST] -= running.devices[-1].weight_bytes + running.devices[-1].expert_bytes
    freed[HOST] += sum(freed[name] for name in shared)

    def after(device: Device) -> Device:
        free = min(device.free_bytes + freed.get(device.name, 0), device.total_bytes)
        more_shared = free - device.free_bytes if device.name in shared else 0
        return replace(device, free_bytes=free, shared_bytes=device.shared_bytes + more_shared)

    return [after(device) for device in devices]
