"""Which device holds each of a model's layers and experts."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from foredraft.llama.breakdown import HOST
from foredraft.llama.devices import Device
from foredraft.llama.split import NO_TENSOR, Override, Split, layer_devices

# The routed experts. Shared experts and the router run for every token, and stay with the layer.
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_BLOCK = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Layout:
    """The default is the CPU alone."""

    devices: tuple[Device, ...] = ()
    # The last layers go to the devices, each taking its share in turn.
    gpu_layers: int = 0
    shares: tuple[float, ...] = ()
    # The first layers, whose experts stay on the CPU.
    cpu_moe_layers: int = 0
    # The recipe's own, which win over `cpu_moe_layers`.
    overrides: tuple[Override, ...] = ()
    # Whether several devices may overlap a prompt's micro-batches, which takes larger buffers.
    pipelined: bool = True

    @property
    def device_name(self) -> str:
        return ",".join(device.name for device in self.devices) or HOST

    @property
    def uploads_experts(self) -> bool:
        return any(device.uploads_experts for device in self.devices)

    @property
    def identity(self) -> str:
        """The same in every process that has these devices."""
        devices = [(device.name, device.description) for device in self.devices]
        overrides = [(o.pattern, o.device and o.device.name) for o in self.split.overrides]
        return repr((devices, self.gpu_layers, self.shares, overrides))

    @property
    def split(self) -> Split:
        layers = "|".join(map(str, range(self.cpu_moe_layers)))
        spilled = [Override(rf"blk\.({layers}){_EXPERTS}")] if layers and self.devices else []
        overrides = (*self.overrides, *spilled)
        # llama.cpp has no switch for that, but any override turns it off.
        return Split(self.shares, overrides=overrides or (() if self.pipelined else (NO_TENSOR,)))


class Tensors:
    """A model's tensor sizes by layer. The output layer is the last."""

    def __init__(
        self, sizes: Mapping[str, int], layers: int, loaded_layers: int, mtp_layers: int = 0
    ) -> None:
        """`layers` counts the MTP layers and the output layer, as llama.cpp does even when it
        leaves the MTP layers out. Blocks from `loaded_layers` on are left out."""
        self.layers, self.main_layers = layers, layers - 1 - mtp_layers
        self._sizes: list[dict[str, int]] = [{} for _ in range(layers)]
        for name, size in sizes.items():
            if (block := _BLOCK.match(name)) and int(block[1]) < loaded_layers:
                self._sizes[int(block[1])][name] = size
        # Without an output matrix of its own, the layer gets a copy of the embeddings.
        output = "output.weight" if "output.weight" in sizes else "token_embd.weight"
        self._sizes[-1][output] = sizes.get(output, 0)
        self._experts = {name for name in sizes if re.search(_EXPERTS, name)}
        self.moe_layers = [n for n, layer in enumerate(self._sizes) if self._experts & layer.keys()]

    def homes(self, layout: Layout) -> list[str]:
        """The name of each layer's device."""
        indices = layer_devices(self.layers, layout.gpu_layers, layout.shares)
        return [HOST if index is None else layout.devices[index].name for index in indices]

    def own_bytes(self, layout: Layout) -> list[int]:
        """For each offloaded layer, the weights that go wherever the layer does."""
        overrides = layout.split.overrides
        return [
            sum(size for name, size in layer.items() if not _overridden(name, overrides))
            for layer in self._sizes[self.layers - layout.gpu_layers :]
        ]

    def experts(self, layout: Layout) -> list[Counter[str]]:
        """For each layer that has experts, their bytes by device."""
        homes, overrides = self.homes(layout), layout.split.overrides
        found: list[Counter[str]] = []
        for number in self.moe_layers:
            found.append(Counter())
            for name in self._experts & self._sizes[number].keys():
                found[-1][_overridden(name, overrides) or homes[number]] += self._sizes[number][
                    name
                ]
        return found

    def cpu_moe_layers(self, layout: Layout) -> int:
        return sum(HOST in layer for layer in self.experts(layout))

    def has_cacheable_experts(self, layout: Layout) -> bool:
        """Whether a main layer that is on a device has all its experts on the CPU."""
        homes, layers = self.homes(layout), zip(self.moe_layers, self.experts(layout), strict=True)
        return any(
            n < self.main_layers and homes[n] != HOST and own.keys() == {HOST} for n, own in layers
        )


def _overridden(name: str, overrides: Sequence[Override]) -> str | None:
    for override in overrides:
        if re.search(override.pattern, name):
            return override.device.name if override.device else HOST
    return None


def share_out(costs: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """How many of the layers each device takes in turn, leaving the fullest the most room."""

    def fill(spare: int) -> list[int]:
        counts: list[int] = []
        for room in rooms:
            taken = end = sum(counts)
            while end < len(costs) and sum(costs[taken : end + 1]) <= room - spare:
                end += 1
            counts.append(end - taken)
        return counts

    low, high = max(rooms) - sum(costs), max(rooms)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if sum(fill(middle)) == len(costs) else (low, middle - 1)
    return fill(low)
