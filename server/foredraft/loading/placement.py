"""Decides where a GGUF's layers go, and the shape of its context."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from foredraft.contracts.recipe import RecipeOptions
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.devices import Device, free_host_bytes
from foredraft.llama.footprint import Footprint
from foredraft.llama.model import LlamaModel
from foredraft.loading.fitting import Fit, MemoryEstimate, fit
from foredraft.loading.static_runner import static_width
from foredraft.loading.tuning import thread_counts

# Slots beyond the running requests', for finished conversations; and spare ids for trees.
_IDLE_SLOTS, _SPARE_BRANCHES = 8, 12
# A recurrent model keeps a copy of its state for each token that it can take back.
_MOST_SNAPSHOTS, _SNAPSHOT_BYTES = 16, 1 << 30
_ASSUMED_CONTEXT = 4096


@dataclass(frozen=True)
class LoadConfig:
    """What a recipe asks for one of its models."""

    options: RecipeOptions
    devices: list[Device]
    gpu_layers: int | None
    # The longest draft that will have to be taken back.
    draft_max: int
    static: bool = False
    # A draft model needs no more context than its target has.
    most_context: int | None = None
    # Memory that the recipe's other model needs on the host and on these devices.
    reserved_host_bytes: int = 0
    reserved_gpu_bytes: int = 0


@dataclass(frozen=True)
class Placement:
    path: Path
    devices: list[Device]
    fit: Fit
    settings: ContextSettings
    # The context that was wanted, before fitting.
    full_context: int
    all_layers: int
    cell_bytes: float

    @property
    def offloaded(self) -> bool:
        return self.fit.gpu_layers > 0

    @property
    def device_name(self) -> str:
        return ",".join(device.name for device in self.devices) if self.offloaded else "CPU"

    def load(self, *, load_mtp: bool = False) -> LlamaModel:
        devices = self.devices if self.offloaded else []
        return LlamaModel(self.path, devices, self.fit.gpu_layers, load_mtp=load_mtp)


def place(path: Path, config: LoadConfig) -> Placement:
    footprint = Footprint(path)
    try:
        model = footprint.model
        model.check_generates_text()
        settings = _with_snapshots(footprint, _context_settings(model, config), config.draft_max)
        # Static passes write their padding into cells of their own.
        padding = settings.batch_rows if config.static else 0

        @cache
        def context_bytes(context: int) -> int:
            return footprint.context_bytes(replace(settings, cells=context + padding))

        trained = model.trained_context or _ASSUMED_CONTEXT
        trained = min(trained, config.most_context or trained)
        estimate = MemoryEstimate(
            path.name, model.weight_bytes, model.layers + 1, trained, context_bytes
        )
        gpu_free = sum(device.free_bytes for device in config.devices)
        gpu_layers = config.gpu_layers
        if config.devices and (not gpu_free or config.static):
            # The device does not say what it has free, or cannot share a model with the CPU.
            gpu_free, gpu_layers = free_host_bytes(), -1 if gpu_layers is None else gpu_layers
        fitted = fit(
            estimate,
            free_host_bytes() - config.reserved_host_bytes,
            gpu_free - config.reserved_gpu_bytes if config.devices else None,
            config.options.ctx_size,
            gpu_layers,
        )
        return Placement(
            path,
            config.devices,
            fitted,
            replace(settings, cells=fitted.context_size + padding),
            config.options.ctx_size or trained,
            estimate.layers,
            footprint.cell_bytes(settings),
        )
    finally:
        footprint.close()


def _context_settings(model: LlamaModel, config: LoadConfig) -> ContextSettings:
    options = config.options
    parallel = options.parallel
    if model.recurrent or model.window:
        # Here each slot costs a state or a window of its own. Guidance needs two.
        slots, branches = max(parallel, 2), 0
    else:
        slots, branches = 2 * parallel + _IDLE_SLOTS, _SPARE_BRANCHES
    default_rows = 512
    least_rows = max(4 * parallel, slots + branches, 8)
    batch_rows = max(options.batch_size or options.ubatch_size or default_rows, least_rows)
    ubatch_rows = min(batch_rows, max(options.ubatch_size or default_rows, least_rows))
    output_rows = max(128, 4 * parallel, 2 * (config.draft_max + 1))
    if config.static:
        slots, branches = 1, 0
        batch_rows = ubatch_rows = static_width(options)
        output_rows = batch_rows if config.draft_max else 1
    threads = options.threads or thread_counts()[0]
    return ContextSettings(
        cells=1024,
        slots=slots,
        batch_rows=batch_rows,
        ubatch_rows=ubatch_rows,
        output_rows=output_rows,
        threads=threads,
        batch_threads=threads,
        flash_attn=options.flash_attn is not False or bool(options.batch_invariant),
        cache_type_k=options.cache_type_k,
        cache_type_v=options.cache_type_v,
        spare_branches=branches,
    )


def _with_snapshots(
    footprint: Footprint, settings: ContextSettings, wanted: int
) -> ContextSettings:
    if not footprint.model.recurrent or not wanted:
        return settings
    each = footprint.context_bytes(replace(settings, snapshots=1)) - footprint.context_bytes(
        settings
    )
    affordable = min(_SNAPSHOT_BYTES, free_host_bytes() // 8) // max(each, 1)
    return replace(settings, snapshots=min(wanted, _MOST_SNAPSHOTS, affordable))
