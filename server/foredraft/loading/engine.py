"""From a recipe whose files are on disk to a running engine."""

from dataclasses import replace

from foredraft.contracts.model import EngineInfo, ModelSpec
from foredraft.contracts.recipe import RecipeOptions
from foredraft.engine.engine import Engine
from foredraft.kv_cache.cache import KvCache
from foredraft.llama import kernels
from foredraft.llama.devices import (
    choose_devices,
    declare_static_width,
    free_host_bytes,
    list_devices,
    unused_gpu_warning,
)
from foredraft.llama.kernels import KernelStatus
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.draft_loader import DraftLoader
from foredraft.loading.placement import LoadConfig, Placement, place
from foredraft.loading.profiling import measure_curve
from foredraft.loading.static_runner import StaticRunner, needs_static_shapes, static_width
from foredraft.loading.tuning import tune
from foredraft.sampling.grammar_tokenizer import tokenizer_for
from foredraft.sampling.plugins import check_processors
from foredraft.speculation.drafters.registry import retrieval_drafters
from foredraft.speculation.planner import Planner
from foredraft.speculation.speculator import Speculator

# Unless the recipe says otherwise, saved conversations take this share of the memory left free.
_CACHE_SHARE, _MOST_CACHE_BYTES = 0.25, 8 << 30
_UNQUANTIZED = ("f32", "f16", "bf16")


def load_engine(spec: ModelSpec) -> Engine:
    options, config = spec.recipe.recipe_options, spec.recipe.speculative_config
    check_processors(spec.recipe.sampling)
    declare_static_width(static_width(options))
    present = list_devices()
    devices = choose_devices(options.device, present, "recipe_options.device")
    static = needs_static_shapes(options, devices)

    draft = DraftLoader(spec, present)
    draft_max = 0 if static and "none" in config.spec_types else config.draft_max
    load_config = LoadConfig(options, devices, options.gpu_layers, draft_max, static)
    placement = place(spec.main_path, draft.leave_room(load_config))
    kernel_status = _choose_kernels(options, placement)
    model = placement.load(load_mtp=draft.needs_mtp_layers)
    if static:
        # Tuning would run passes of other shapes.
        target, tuning_note = LlamaRunner(model, placement.settings), None
    else:
        target, tuning_note = _open_context(spec, model, placement, kernel_status)
    runner = StaticRunner(target, spec.main_path.name) if static else target

    cache_bytes = min(_MOST_CACHE_BYTES, int(_CACHE_SHARE * free_host_bytes()))
    if options.cache_ram_mb is not None:
        cache_bytes = options.cache_ram_mb << 20
    # Saved states at message boundaries may take as much again, over all slots.
    kv_cache = KvCache(runner, cache_bytes // runner.limits.slots)
    drafters = [*retrieval_drafters(model.vocabulary), *draft.load(target, kv_cache, placement)]
    planner = Planner(measure_curve(runner, model, placement), runner.limits)
    speculator = Speculator(drafters, config, planner)
    invariant = not placement.offloaded and kernels.is_batch_invariant()
    degraded = [
        unused_gpu_warning(present),
        tuning_note,
        *_shortfalls(options, placement, invariant),
    ]
    info = EngineInfo(
        context_size=min(placement.fit.context_size, runner.limits.cells),
        parallel=1 if static else options.parallel,
        threads=target.settings.threads,
        flash_attn=target.settings.flash_attn,
        device=placement.device_name,
        gpu_layers=placement.fit.gpu_layers,
        kernels=kernel_status.name,
        kernels_reason=kernel_status.reason,
        batch_invariant=invariant,
        static_shapes=static,
        rollback=runner.limits.rollback,
        drafters=tuple(d.name for d in speculator.select(config)),
        prefix_cache_bytes=cache_bytes,
        degraded=(*filter(None, degraded), *draft.degraded),
    )
    if model.vocabulary.end_tokens:
        # Building it holds the GIL, so even on another thread it would stop the steps.
        tokenizer_for(model.vocabulary, "grammar")
    return Engine(info, kv_cache, model.vocabulary, speculator)


def _choose_kernels(options: RecipeOptions, placement: Placement) -> KernelStatus:
    if placement.offloaded:
        return KernelStatus(False, "stock", f"{placement.device_name} holds the model")
    if options.kernels == "stock" and not options.batch_invariant:
        return KernelStatus(False, "stock", "the recipe asks for them")
    return kernels.activate(invariant=bool(options.batch_invariant))


def _open_context(
    spec: ModelSpec, model: LlamaModel, placement: Placement, kernel_status: KernelStatus
) -> tuple[LlamaRunner, str | None]:
    """The tuned context, and a warning if it was tuned for a machine that was busy."""
    options = spec.recipe.recipe_options
    flash_attn = options.flash_attn
    if options.batch_invariant or (flash_attn is None and options.cache_type_v not in _UNQUANTIZED):
        flash_attn = True
    setup = f"{placement.device_name} {placement.fit.gpu_layers} {kernel_status.name}"
    tuning = tune(model, placement.settings, options.threads, flash_attn, spec.tuning_folder, setup)
    if kernel_status.active:
        # Forgets the passes that tuning ran with other settings.
        kernels.activate()
    settings = replace(
        placement.settings,
        threads=tuning.threads,
        batch_threads=tuning.batch_threads,
        flash_attn=tuning.flash_attn,
        asynchronous=placement.fit.gpu_layers >= placement.all_layers,
        # With flash attention a pass reads only its own sequences' cells.
        idle_cells_are_free=tuning.flash_attn and not placement.offloaded,
    )
    note = None
    if tuning.disturbed and tuning.threads < placement.settings.threads:
        note = (
            f"The machine was busy at load, so the model runs on {tuning.threads} of "
            f"{placement.settings.threads} threads. Load it again when the machine is idle."
        )
    return LlamaRunner(model, settings), note


def _shortfalls(options: RecipeOptions, placement: Placement, invariant: bool) -> list[str]:
    fit, notes = placement.fit, []
    if fit.context_size < placement.full_context:
        notes.append(
            f"The context was reduced from {placement.full_context} to {fit.context_size} tokens "
            "to fit free kv_cache."
        )
    if placement.devices and options.gpu_layers is None and fit.gpu_layers < placement.all_layers:
        notes.append(f"Only {fit.gpu_layers} of {placement.all_layers} layers fit on the GPU.")
    if options.batch_invariant and not invariant:
        notes.append(
            "batch_invariant does not hold: it needs Foredraft's CPU kernels, the whole model on "
            "the CPU, and attention without ALiBi."
        )
    if options.batch_invariant and (options.kernels == "stock" or options.flash_attn is False):
        notes.append("batch_invariant overrides kernels: stock and flash_attn: false.")
    return notes
