"""Says where a fit puts things, and what it gave up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.placement import DeviceUse, Placement
from foredraft.contracts.recipe import Recipe
from foredraft.llama.breakdown import HOST, Usage, memory_breakdown
from foredraft.llama.devices import Device
from foredraft.llama.model import LlamaModel
from foredraft.loading.drafters.loader import WeightsLoader
from foredraft.loading.fit.budget import GIBIBYTE, Budget
from foredraft.loading.fit.dry_runs import Sizes
from foredraft.loading.fit.layout import Layout, Tensors
from foredraft.loading.fit.offload import OffloadConfig
from foredraft.loading.fit.search import ContextGoal, Fit

# A coding agent's first prompt takes up to half of this.
AGENT_CONTEXT = 32768
# With less, Claude Code compacts its history at nearly every turn.
_CODING_CONTEXT = 49152


def agent_context(recipe: Recipe) -> int:
    """0 unless the recipe is for agents."""
    if "coding" in recipe.labels:
        return _CODING_CONTEXT
    return AGENT_CONTEXT if "tool-calling" in recipe.labels else 0


def describe(
    found: Fit,
    goal: ContextGoal,
    tensors: Tensors,
    sizes: Sizes,
    drafts: Mapping[WeightsLoader, Layout],
    devices: Sequence[Device],
) -> Placement:
    """`devices` ends with the CPU. Those that hold nothing are left out."""
    homes = tensors.homes(found.layout)
    # The MTP layers come just before the output layer.
    draft_devices = [
        homes[-2] if loader.in_main_file else layout.device_name
        for loader, layout in drafts.items()
    ]
    return Placement(
        context_size=found.context_size,
        wanted_context_size=goal.wanted,
        layers=tensors.layers,
        gpu_layers=found.layout.gpu_layers,
        moe_layers=len(tensors.moe_layers),
        cpu_moe_layers=tensors.cpu_moe_layers(found.layout),
        flash_attn=True,
        paged=found.paged,
        draft_device=",".join(dict.fromkeys(draft_devices)) or None,
        devices=_uses(found.layout, tensors, sizes, devices),
    )


def describe_unfitted(
    model: LlamaModel,
    context: Any,
    devices: Sequence[Device],
    present: Sequence[Device],
    gpu_layers: int,
    context_size: int,
) -> Placement:
    """For a model that llama.cpp has split by free memory. `context` may be a dry run."""
    tensors = Tensors(
        read_model_header(model.path).tensor_bytes, model.all_layers + 1, model.layers
    )
    offloaded = tensors.layers if gpu_layers < 0 else min(gpu_layers, tensors.layers)
    shares = tuple(float(device.free_bytes or 1) for device in devices)
    layout = Layout(tuple(devices), offloaded if devices else 0, shares)
    host = next(device for device in present if device.kind == "cpu")
    sizes = Sizes(memory_breakdown(context, devices), {})
    found, goal = Fit(layout, context_size, sizes.total, False), ContextGoal(context_size, 0, 0)
    return describe(found, goal, tensors, sizes, {}, (*devices, host))


def _uses(
    layout: Layout, tensors: Tensors, sizes: Sizes, devices: Sequence[Device]
) -> tuple[DeviceUse, ...]:
    homes, experts = tensors.homes(layout), sum(tensors.experts(layout), Counter[str]())

    def use(device: Device) -> DeviceUse:
        name = HOST if device.kind == "cpu" else device.name
        target = sizes.target.get(name, Usage())
        # A device that lacks a tensor's type leaves it to the CPU.
        expert_bytes = min(experts[name], target.weights)
        return DeviceUse(
            name=name,
            description=device.description,
            kind=device.kind,
            total_bytes=device.total_bytes,
            free_bytes=device.free_bytes,
            shares_host_memory=device.shared_bytes > 0,
            layers=homes.count(name),
            weight_bytes=target.weights - expert_bytes,
            expert_bytes=expert_bytes,
            cache_bytes=target.cache,
            compute_bytes=target.compute,
            draft_bytes=sizes.speculation.get(name, Usage()).total,
            expert_cache_bytes=target.expert_cache,
        )

    return tuple(each for each in map(use, devices) if each.used_bytes)


def shortfalls(
    spec: ModelSpec,
    found: Fit,
    goal: ContextGoal,
    config: OffloadConfig,
    tensors: Tensors,
    budget: Budget,
) -> list[str]:
    layout, notes = found.layout, _context_notes(spec, found, goal, budget)
    cached = any(use.expert_cache for use in found.footprint.values())
    if layout.devices and layout.cpu_moe_layers and config.cpu_moe_layers is None:
        notes.append(
            f"The experts of {tensors.cpu_moe_layers(layout)} of {len(tensors.moe_layers)} layers "
            "are on the CPU, since they do not fit on the GPU"
            + (", which keeps a cache of them." if cached else ".")
        )
    if spec.recipe.recipe_options.expert_cache_mb and not tensors.has_cacheable_experts(layout):
        notes.append(
            "expert_cache_mb has no effect, since no layer is on a GPU with its experts on the CPU."
        )
    if config.devices and config.gpu_layers is None and layout.gpu_layers < tensors.layers:
        notes.append(
            f"Only {layout.gpu_layers} of {tensors.layers} layers fit on the GPU. A lower ctx_size "
            "or a quantized cache leaves room for more."
        )
    if (slack := budget.device_slack(found.footprint)) < 0:
        notes.append(
            f"What the recipe fixes leaves a GPU only {(budget.margin + slack) >> 20} MiB free, "
            "which its driver may outgrow."
        )
    if found.paged:
        weights = found.footprint[HOST].weights
        room = budget.host_free - budget.host_bytes(found.footprint, paged=True)
        notes.append(
            f"The CPU's {weights / GIBIBYTE:.1f} GiB of weights have {room / GIBIBYTE:.1f} GiB of "
            "memory, so they are paged in from the file as they are used, at the disk's speed."
        )
    return notes


def _context_notes(spec: ModelSpec, found: Fit, goal: ContextGoal, budget: Budget) -> list[str]:
    context, notes = found.context_size, []
    if context < goal.wanted:
        notes.append(
            f"The context was reduced from {goal.wanted} to {context} tokens to fit free memory."
        )
    if context < (needed := agent_context(spec.recipe)) and not goal.fixed:
        host = (budget.paged_slack if found.paged else budget.host_slack)(found.footprint)
        if context == goal.wanted:
            cause = "the model was trained for no more"
        elif budget.device_slack(found.footprint) < host:
            cause = "the weights that the recipe fixes on the GPU leave no room for more"
        else:
            cause = "the host has no memory free for more. A q8_0 cache would take half as much"
        notes.append(f"Agents need a context of {needed} tokens, and this has {context}: {cause}.")
    return notes
