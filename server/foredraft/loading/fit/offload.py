"""Finds the layout that keeps the most on the devices: experts leave first, and then layers."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.recipe import Recipe, RecipeOptions
from foredraft.llama.breakdown import Usage
from foredraft.llama.devices import Device, check_one_back_end_per_card, choose_devices
from foredraft.llama.split import Override, buffer_name
from foredraft.loading.fit.budget import Budget, Footprint
from foredraft.loading.fit.layout import Layout, Tensors, share_out
from foredraft.loading.static_runner import needs_static_shapes

_MOST_REBALANCES = 4

Measure = Callable[[Layout, int], Footprint]
Slack = Callable[[Footprint], int]


@dataclass(frozen=True)
class OffloadConfig:
    """What the recipe fixes for one model. None and () are fitted."""

    devices: tuple[Device, ...] = ()
    gpu_layers: int | None = None
    cpu_moe_layers: int | None = None
    shares: tuple[float, ...] = ()
    overrides: tuple[Override, ...] = ()


class Offloader:
    """Its steps are numbered from 0, and each takes more off the devices than the last."""

    def __init__(
        self, tensors: Tensors, config: OffloadConfig, budget: Budget, measure: Measure
    ) -> None:
        self.tensors, self.config, self.budget, self._measure = tensors, config, budget, measure
        self._steps = _steps(tensors, config)
        self.last_step = len(self._steps) - 1
        # The last one that moves only experts.
        layers = [step.gpu_layers for step in self._steps]
        self.last_expert_step = layers.count(layers[0]) - 1
        # From the last measurement: a layer's cache, and what else each device held.
        self._layer_cache = 0
        self._overhead = dict.fromkeys((device.name for device in config.devices), 0)
        self._arranged: dict[tuple[int, int], tuple[Layout, Footprint]] = {}

    def first_step(self, context: int, slack: Slack) -> int | None:
        """The first that fits, if any does."""

        def slack_at(step: int) -> int:
            return slack(self.arrange(step, context)[1])

        # Experts and layers free memory at different rates, so each range is searched alone.
        kept = self.last_expert_step
        for first, last in ((0, kept), (kept, self.last_step)):
            if (found := last_fitting(-last, -first, lambda n: slack_at(-n))) is not None:
                return -found
        return None

    def arrange(self, step: int, context: int) -> tuple[Layout, Footprint]:
        """The step's layout, with its layers shared out so that every device has room."""
        if (step, context) not in self._arranged:
            tried: dict[Layout, Footprint] = {}
            for _ in range(_MOST_REBALANCES):
                layout = self._share_out(self._steps[step])
                if layout in tried:
                    break
                tried[layout] = self._measure(layout, context)
                self._learn(layout, tried[layout])
                if self.budget.device_slack(tried[layout]) >= 0:
                    break
            best = max(tried, key=lambda layout: self.budget.device_slack(tried[layout]))
            self._arranged[step, context] = best, tried[best]
        return self._arranged[step, context]

    def _share_out(self, layout: Layout) -> Layout:
        devices = self.config.devices
        shares = self.config.shares if layout.gpu_layers else (0.0,) * len(devices)
        if devices and not shares:
            costs = [size + self._layer_cache for size in self.tensors.own_bytes(layout)]
            rooms = [self.budget.room(d) - self._overhead[d.name] for d in devices]
            shares = tuple(share_out(costs, rooms))
        named = {override.device for override in layout.overrides}
        # llama.cpp would give even a device without layers a compute buffer.
        used = {d: share for d, share in zip(devices, shares, strict=True) if share or d in named}
        return replace(layout, devices=tuple(used), shares=tuple(used.values()))

    def _learn(self, layout: Layout, footprint: Footprint) -> None:
        if not layout.gpu_layers:
            return
        self._layer_cache = (
            sum(footprint[d.name].cache for d in layout.devices) // layout.gpu_layers
        )
        self._overhead = {name: footprint.get(name, Usage()).total for name in self._overhead}
        homes = self.tensors.homes(layout)[-layout.gpu_layers :]
        for home, size in zip(homes, self.tensors.own_bytes(layout), strict=True):
            self._overhead[home] -= size + self._layer_cache


def _steps(tensors: Tensors, config: OffloadConfig) -> list[Layout]:
    if not config.devices:
        return [Layout()]
    layers = tensors.layers if config.gpu_layers is None else min(config.gpu_layers, tensors.layers)
    spills = [0, *(n + 1 for n in tensors.moe_layers if n >= tensors.layers - layers)]
    if config.cpu_moe_layers is not None:
        spills = [min(config.cpu_moe_layers, tensors.layers)]
    steps = [Layout(config.devices, layers, (), spill, config.overrides) for spill in spills]
    if len(config.devices) > 1 and not steps[0].split.overrides:
        steps.insert(1, replace(steps[0], pipelined=False))
    if config.gpu_layers is None:
        steps += [replace(steps[-1], gpu_layers=fewer) for fewer in reversed(range(layers))]
    return steps


def last_fitting(low: int, high: int, slack: Callable[[int], int]) -> int | None:
    """The largest number in the range whose slack is not negative. Slack falls as it grows.

    Each probe is a dry run, and slack is nearly linear, so this interpolates.
    """
    if (high_slack := slack(high)) >= 0:
        return high
    if (low_slack := slack(low)) < 0:
        return None
    slow_rounds = 0
    while (width := high - low) > 1:
        share = 0.5 if slow_rounds > 1 else low_slack / (low_slack - high_slack)
        middle = low + min(max(1, int(width * share)), width - 1)
        if (found := slack(middle)) >= 0:
            low, low_slack = middle, found
        else:
            high, high_slack = middle, found
        slow_rounds = slow_rounds + 1 if 2 * (high - low) > width else 0
    return low


_ALL = 1 << 30


def target_offload(
    options: RecipeOptions, present: list[Device], tensors: Collection[str], notes: list[str]
) -> OffloadConfig:
    """Adds a sentence to `notes` for each setting that has no effect."""
    devices = choose_devices(options.device, present, "recipe_options.device")
    shares = options.tensor_split
    if options.split_mode == "none" and devices:
        devices, shares = [_main_gpu(options.main_gpu or 0, devices)], ()
    overrides = tuple(_override(text, devices, tensors, notes) for text in options.tensor_overrides)
    if not devices:
        asked = [key for key in ("gpu_layers", "tensor_split") if getattr(options, key)]
        if asked and options.device is None:
            notes.append(f"There is no GPU for {' and '.join(asked)}, so the CPU runs the model.")
        return OffloadConfig()
    if any(shares[len(devices) :]):
        notes.append(
            f"tensor_split has {len(shares)} shares for {len(devices)} devices, so the last "
            f"{len(shares) - len(devices)} are ignored."
        )
    shares = (*shares, *[0.0] * len(devices))[: len(devices)]
    if options.split_mode in ("row", "tensor"):
        notes.append(
            f"With split_mode {options.split_mode} the sizes are those of a split by layer in the "
            "same proportions, and so only close."
        )
        shares = shares if any(shares) else tuple(float(d.free_bytes) for d in devices)
    return OffloadConfig(
        tuple(devices),
        _gpu_layers(options.gpu_layers, options, devices),
        _ALL if options.cpu_moe_layers == "all" else options.cpu_moe_layers,
        shares if any(shares) else (),
        overrides,
    )


def draft_offload(recipe: Recipe, present: list[Device], target: OffloadConfig) -> OffloadConfig:
    config = recipe.speculative_config
    if config.draft_device is not None:
        key = "speculative_config.draft_device"
        devices = choose_devices(config.draft_device, present, key)
        check_one_back_end_per_card([*target.devices, *devices], key)
    else:
        # Its passes are short, so it stays on one device. The last has the output layer.
        devices = sorted(target.devices, key=lambda device: device.free_bytes)[-1:]
    gpu_layers = _gpu_layers(config.draft_gpu_layers, recipe.recipe_options, devices)
    return OffloadConfig(tuple(devices), gpu_layers)


def _gpu_layers(asked: int | None, options: RecipeOptions, devices: Sequence[Device]) -> int | None:
    if asked is None:
        # Static graphs cannot share a model with the CPU, and unknown memory cannot be fitted.
        whole = needs_static_shapes(options, devices) or any(not d.total_bytes for d in devices)
        return _ALL if whole else None
    return _ALL if asked < 0 else asked


def _main_gpu(number: int, devices: Sequence[Device]) -> Device:
    if number >= len(devices):
        names = ", ".join(device.name for device in devices)
        raise ModelLoadError(f"main_gpu is {number}, and the devices, from 0, are: {names}.")
    return devices[number]


def _override(
    text: str, devices: Sequence[Device], tensors: Collection[str], notes: list[str]
) -> Override:
    pattern, _, name = text.rpartition("=")
    try:
        matches = re.compile(pattern).search
    except re.error as error:
        raise ModelLoadError(
            f"tensor_overrides has '{pattern}', which is no regular expression: {error}."
        ) from error
    if not any(map(matches, tensors)):
        notes.append(f"tensor_overrides has '{pattern}', which matches no tensor.")
    name = name.strip()
    # llama.cpp chooses by itself among the host's buffer types, such as CUDA_Host.
    if name.lower() == "cpu" or name.endswith("_Host"):
        return Override(pattern)
    for device in devices:
        if name.lower() == device.name.lower() or (device.handle and name == buffer_name(device)):
            return Override(pattern, device)
    known = ", ".join([*(device.name for device in devices), "CPU"])
    raise ModelLoadError(f"tensor_overrides names '{name}', and the model's devices are: {known}.")
