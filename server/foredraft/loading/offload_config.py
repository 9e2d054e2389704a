"""Reads a recipe's choice of devices, layers, experts and tensors."""

import re
from collections.abc import Collection, Sequence

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.recipe import Recipe, RecipeOptions
from foredraft.llama.devices import Device, choose_devices
from foredraft.llama.split import Override, buffer_name
from foredraft.loading.offloading import OffloadConfig
from foredraft.loading.static_runner import needs_static_shapes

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
        devices = choose_devices(config.draft_device, present, "speculative_config.draft_device")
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
