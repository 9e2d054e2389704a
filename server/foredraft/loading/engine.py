"""From a recipe whose files are on disk to a running engine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from foredraft.contracts.cache_folder import conversations_folder
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.images import ImageEncoder
from foredraft.contracts.model import EngineInfo, ModelSpec
from foredraft.contracts.placement import Placement
from foredraft.contracts.recipe import RecipeOptions
from foredraft.engine.engine import Engine
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.disk import DiskStore
from foredraft.kv_cache.disk_budget import DiskBudget
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.pinned.state_layout import probe_layout
from foredraft.loading.cache_identity import cache_identity, file_identity
from foredraft.loading.check import check_spec, prepare
from foredraft.loading.drafters.loader import LoadContext, learning_source
from foredraft.loading.drafters.selection import note_or_raise
from foredraft.loading.fit.budget import GIBIBYTE
from foredraft.loading.fit.planner import LoadPlan
from foredraft.loading.invariance import WatchedRunner, known_variance
from foredraft.loading.measure.expert_cache import after_trial, trial_record, try_cache
from foredraft.loading.measure.passes import measure_curve
from foredraft.loading.measure.records import Disturbance
from foredraft.loading.measure.threads import tune
from foredraft.loading.measure.uploads import tune_uploads
from foredraft.loading.self_test import top_k_fault
from foredraft.loading.static_runner import StaticRunner
from foredraft.platform import memory
from foredraft.platform.cores import FreeCores
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.registry import retrieval_drafters
from foredraft.speculation.planner import Planner
from foredraft.speculation.speculator import Speculator

__all__ = ["check_spec", "load_engine"]

# Unless the recipe says otherwise, saved conversations take this share of the memory left free.
_CACHE_SHARE, _MOST_CACHE_BYTES = 0.25, 8 * GIBIBYTE


def load_engine(spec: ModelSpec) -> Engine:
    options, config = spec.recipe.recipe_options, spec.recipe.speculative_config
    watch = Disturbance()
    plan, kernel_status = prepare(spec, watch=watch)
    plan, model = _load_and_try_cache(spec, plan, kernel_status.name, watch)
    notes, setup = list(plan.placement.notes), _setup(spec, plan, kernel_status.name)
    settings = _tuned(spec, model, plan, setup, watch)
    placement = plan.placement if settings.flash_attn else plan.without_flash_attn or plan.placement
    # Clearing the cache leaves the GIL free, and nothing is timed meanwhile.
    with ThreadPoolExecutor(1) as beside:
        beside.submit(model.vocabulary.read_tables)
        target = WatchedRunner(model, settings)
    target.variance = known_variance(plan.layout, kernel_status, settings.flash_attn)
    if settings.candidate_rows and (fault := top_k_fault(target)):
        target.fetch_whole_rows()
        notes.append(f"Top-k on the GPU is off, since {fault}. Whole rows of logits are fetched.")
    runner = StaticRunner(target, spec.main_path.name) if plan.static else target

    cache_bytes = min(_MOST_CACHE_BYTES, int(_CACHE_SHARE * plan.spare_bytes))
    if options.cache_ram_mb is not None:
        cache_bytes = options.cache_ram_mb << 20
    kv_cache = KvCache(runner)
    # The size of the context does not change what a short pass costs, nor does a little more cache.
    rough = replace(settings, cells=0, expert_cache_bytes=settings.expert_cache_bytes.bit_length())
    setup += f" {rough} {options.batch_invariant}"
    budget = _disk_budget(spec)
    source = learning_source(spec, model.vocabulary, budget, plan.max_learners)
    drafters = retrieval_drafters(model.vocabulary, source)
    drafters += _load_drafts(
        plan, LoadContext(plan.layout, placement.paged, target, kv_cache, setup, watch, notes)
    )
    setup += f" {[drafter.name for drafter in drafters]}"
    upload = None
    if plan.uploads_experts:
        upload = tune_uploads(target, plan.layout.devices, spec.tuning_folder, setup, watch)
    curve = measure_curve(runner, model, plan.cell_bytes, spec.tuning_folder, setup, watch)
    if upload:
        curve.expect(upload)
    planner = Planner(curve, runner.limits)
    speculator = Speculator(drafters, config, planner, model.vocabulary.end_tokens)
    info = EngineInfo(
        context_size=min(placement.context_size, runner.limits.cells),
        parallel=1 if plan.static else options.parallel,
        threads=settings.threads,
        flash_attn=settings.flash_attn,
        device=plan.layout.device_name,
        gpu_layers=placement.gpu_layers,
        kernels=kernel_status.name,
        kernels_reason=kernel_status.reason,
        batch_invariant=True,
        static_shapes=plan.static,
        rollback=runner.limits.rollback,
        drafters=tuple(d.name for d in speculator.select(config)),
        prefix_cache_bytes=cache_bytes,
        degraded=(*notes, *_unmet_options(options, placement)),
        placement=placement,
    )
    layout = probe_layout(runner)
    disk = None
    if budget:
        identities = cache_identity(spec, plan, info, target, runner, layout, drafters)
        disk = DiskStore(budget, *identities)
    return Engine(
        info,
        kv_cache,
        model.vocabulary,
        speculator,
        layout=layout,
        disk=disk,
        image_encoder=_load_projector(spec, model, plan, settings.batch_threads),
        suppressed_tokens=target.suppressed_tokens(),
        wants_invariance=bool(options.batch_invariant),
    )


def _setup(spec: ModelSpec, plan: LoadPlan, kernels: str) -> str:
    return f"{plan.layout.identity} {kernels} {plan.placement.paged} {spec.lora}"


def _load_and_try_cache(
    spec: ModelSpec, plan: LoadPlan, kernels: str, watch: Disturbance
) -> tuple[LoadPlan, LlamaModel]:
    """Where resident experts turn out to be faster than a cache of them, it loads again."""
    model = _load_model(spec, plan)
    if not plan.without_expert_cache:
        return plan, model
    settings = _tuned(spec, model, plan, _setup(spec, plan, kernels), watch)
    share = spec.recipe.recipe_options.expert_cache_cpu_share
    trial = trial_record(spec, plan, kernels).measure(lambda: try_cache(model, settings, share))
    settled = after_trial(plan, trial)
    if settled.layout == plan.layout:
        return settled, model
    model.close()
    return settled, _load_model(spec, settled)


def _load_model(spec: ModelSpec, plan: LoadPlan) -> LlamaModel:
    options, layout = spec.recipe.recipe_options, plan.layout
    if plan.uploads_experts and options.mmap is None:
        # A mapped file is not pinned, and uploads at about half the speed.
        options = options.model_copy(update={"mmap": False})
    split = layout.split
    if options.split_mode in ("row", "tensor"):
        split = replace(split, mode=options.split_mode)
    model = LlamaModel(
        spec.main_path,
        layout.devices,
        layout.gpu_layers,
        split=split,
        options=options,
        paged=plan.placement.paged,
        load_mtp=any(loader.in_main_file for loader in plan.drafts),
    )
    for adapter in spec.lora:
        model.add_adapter(adapter)
    return model


def _load_projector(
    spec: ModelSpec, model: LlamaModel, plan: LoadPlan, threads: int
) -> ImageEncoder | None:
    if not spec.mmproj_path:
        return None
    # It loads mtmd, which a build of the bindings may lack.
    from foredraft.llama.projector import Projector

    device = next((d.handle for d in plan.layout.devices if d.backend != "RPC"), None)
    identity = file_identity(spec.mmproj_path)
    return Projector(spec.mmproj_path, model, identity, threads=threads, device=device)


def _disk_budget(spec: ModelSpec) -> DiskBudget | None:
    megabytes = spec.recipe.recipe_options.cache_disk_mb
    if spec.cache_folder is None or megabytes == 0:
        return None
    folder = conversations_folder(spec.cache_folder, spec.main_path)
    return DiskBudget(folder, megabytes and megabytes << 20)


def _tuned(
    spec: ModelSpec, model: LlamaModel, plan: LoadPlan, setup: str, watch: Disturbance
) -> ContextSettings:
    settings, threads = plan.settings, spec.recipe.recipe_options.threads
    if not (threads or settings.asynchronous):
        settings = replace(settings, free_cores=FreeCores())
    # Tuning would run passes of other shapes, time the disk, or time threads that have no work.
    if plan.static or plan.placement.paged or settings.asynchronous:
        return settings
    flash_attn = None if plan.without_flash_attn else settings.flash_attn
    tuning = tune(model, plan.settings, threads, flash_attn, spec.tuning_folder, setup, watch)
    return replace(
        settings,
        threads=tuning.threads,
        batch_threads=tuning.batch_threads,
        flash_attn=tuning.flash_attn,
        idle_cells_are_free=settings.idle_cells_are_free and tuning.flash_attn,
    )


def _load_drafts(plan: LoadPlan, context: LoadContext) -> list[Drafter]:
    drafters = []
    for loader, layout in plan.drafts.items():
        try:
            drafters.append(loader.load(replace(context, layout=layout)))
        except ModelLoadError as error:
            context.notes.append(note_or_raise(loader.spec, error))
    return drafters


def _unmet_options(options: RecipeOptions, placement: Placement) -> list[str]:
    notes = []
    if options.batch_invariant and (options.kernels == "stock" or options.flash_attn is False):
        notes.append("batch_invariant overrides kernels: stock and flash_attn: false.")
    host, locked = placement.devices[-1], memory.locked_memory()
    weights = host.weight_bytes + host.expert_bytes
    # llama.cpp only logs it when the system refuses.
    if options.mlock and locked is not None and locked < 0.9 * weights:
        notes.append(
            f"mlock holds {locked >> 20} of the CPU's {weights >> 20} MiB of weights. "
            "Raise the limit with `ulimit -l`, or LimitMEMLOCK for a service."
        )
    return notes
