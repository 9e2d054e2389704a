"""Where a draft model's or head's layers go, beside their target's."""

from collections.abc import Callable
from dataclasses import replace

from foredraft.loading.fit.budget import Footprint
from foredraft.loading.fit.layout import Layout, Tensors
from foredraft.loading.fit.offload import Measure, OffloadConfig, Offloader

# Where the target does not fit whole, a draft keeps at most this share of their devices.
_DRAFT_SHARE = 0.25


def fit_draft(
    tensors: Tensors,
    config: OffloadConfig,
    measure: Measure,
    target: Offloader,
    target_alone: Callable[[Layout], Footprint],
    context: int,
) -> Layout:
    """The draft's experts get only what the whole target leaves, and its layers up to
    `_DRAFT_SHARE`. They never cost the target its context, nor a mixture of experts a layer."""
    budget, shared = target.budget, target.config.devices
    room = sum(map(budget.room, shared))

    def within(size: int, config: OffloadConfig) -> Layout:
        devices = tuple(
            replace(d, free_bytes=min(d.free_bytes, size + budget.margin)) if d in shared else d
            for d in config.devices
        )
        own = replace(budget, devices=devices)
        offloader = Offloader(tensors, config, own, measure)
        step = offloader.first_step(context, own.device_slack)
        return offloader.arrange(offloader.last_step if step is None else step, context)[0]

    def left_at(step: int) -> int:
        layout = target.arrange(step, context)[0]
        return room - sum(target_alone(layout)[device.name].total for device in layout.devices)

    if (left := left_at(0)) > 0 or not set(config.devices) & set(shared):
        layout = within(left, config)
        if layout.gpu_layers == tensors.layers or left >= _DRAFT_SHARE * room:
            return layout
    size, most = int(_DRAFT_SHARE * room), left_at(target.last_expert_step)
    if target.config.gpu_layers is not None or (target.tensors.moe_layers and most >= 0):
        size = min(size, max(0, most))
    return within(size, replace(config, cpu_moe_layers=tensors.layers if tensors.moe_layers else 0))


def draft_note(tensors: Tensors, layout: Layout, config: OffloadConfig) -> str | None:
    if config.devices and config.gpu_layers is None and layout.gpu_layers < tensors.layers:
        return f"Only {layout.gpu_layers} of the draft's {tensors.layers} layers fit on the GPU."
    if layout.devices and layout.cpu_moe_layers:
        return (
            f"The draft's experts are on the CPU in {tensors.cpu_moe_layers(layout)} of its "
            f"{len(tensors.moe_layers)} layers, to leave room for the model."
        )
    return None
