"""Decides where a recipe's weights, experts, cache and drafts go, and the size of its context."""

from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import ASSUMED_CONTEXT, ModelSpec
from foredraft.contracts.placement import Placement
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.devices import Device, unused_gpu_warning
from foredraft.loading.context import context_settings
from foredraft.loading.drafters.loader import WeightsLoader
from foredraft.loading.drafters.selection import checked_dry_runs
from foredraft.loading.fit.budget import GIBIBYTE, GPU_MARGIN, Budget, Footprint, with_known_memory
from foredraft.loading.fit.drafts import draft_note, fit_draft
from foredraft.loading.fit.dry_runs import Sizes, cache_bytes, cell_bytes
from foredraft.loading.fit.experts import CachedFit, ExpertFitter
from foredraft.loading.fit.layout import Layout
from foredraft.loading.fit.offload import Offloader, draft_offload, target_offload
from foredraft.loading.fit.report import AGENT_CONTEXT, agent_context, describe, shortfalls
from foredraft.loading.fit.search import SHORT_CONTEXT, ContextGoal, Fit, NoRoomError, fit
from foredraft.loading.fit.task_cost import TaskCost
from foredraft.loading.static_runner import needs_static_shapes
from foredraft.platform import memory
from foredraft.speculation.drafters.learned.learner import learner_bytes
from foredraft.speculation.drafters.registry import DRAFTERS

# A dense model's layers cost far more speed on the CPU than experts do, so unless it is for agents
# they leave the devices only for this much context.
_DENSE_CONTEXT = 8192
# llama.cpp cuts a batch to the context's size, and the load's own passes have several rows.
_LEAST_CELLS = 16
# A recurrent model keeps a copy of its state for each token that it can take back.
_MOST_SNAPSHOTS, _SNAPSHOT_BYTES, _SNAPSHOT_SHARE = 16, GIBIBYTE, 1 / 8
# Each row whose top candidates the device may pick adds nodes to the graph of every pass.
_MOST_CANDIDATE_DRAFTS = 64
# The plan holds what is learned for one API key. Further keys take up to this share of the rest.
_LEARNERS_SHARE, _MOST_LEARNERS = 0.25, 8


@dataclass(frozen=True)
class LoadPlan:
    placement: Placement
    layout: Layout
    settings: ContextSettings
    static: bool
    drafts: Mapping[WeightsLoader, Layout]
    # What one more token of context takes.
    cell_bytes: float
    # The host's memory that is left.
    spare_bytes: int
    # For how many API keys the learned drafter has memory.
    max_learners: int
    # The same without flash attention, where tuning may choose that.
    without_flash_attn: Placement | None
    # The same without a cache of experts, where a load's trial of it may choose that, and the
    # share of a reply's time that the cache must save. Without a share it need only be correct.
    without_expert_cache: "LoadPlan | None" = None
    least_cache_gain: float | None = None

    @property
    def uploads_experts(self) -> bool:
        on_cpu = self.placement.cpu_moe_layers
        return bool(on_cpu) and self.layout.uploads_experts and not self.static


def plan_load(spec: ModelSpec, present: list[Device], *, tunes_flash_attn: bool) -> LoadPlan:
    """`present` has every device, the CPU too, with its free memory.

    A drafter that only `auto` chose is left out sooner than let the load fail.
    """
    spec_types = spec.recipe.speculative_config.spec_types
    try:
        return _plan_load(spec, present, tunes_flash_attn, learns=True)
    except NoRoomError as error:
        failure = error
    if "auto" in spec_types and "learned" not in spec_types:
        with suppress(NoRoomError):
            note = "The learned drafter is not used, since there is too little memory for it."
            lesser = replace(spec, notes=(*spec.notes, note))
            return _plan_load(lesser, present, tunes_flash_attn, learns=False)
    if not spec.draft_path or spec.recipe.speculative_config.needs_weights:
        raise failure
    note = f"{spec.draft_path.name} is not used, since it does not fit. With it: {failure}"
    lesser = replace(spec, draft_path=None, notes=(*spec.notes, note))
    return plan_load(lesser, present, tunes_flash_attn=tunes_flash_attn)


def _plan_load(
    spec: ModelSpec, present: list[Device], tunes_flash_attn: bool, *, learns: bool
) -> LoadPlan:
    with ExitStack() as stack:
        return _Planner(spec, present, stack, tunes_flash_attn, learns).plan()


class _Planner:
    def __init__(
        self,
        spec: ModelSpec,
        present: list[Device],
        stack: ExitStack,
        tunes_flash_attn: bool,
        learns: bool,
    ) -> None:
        """`stack` closes its dry runs."""
        self._spec, self._tunes_flash_attn = spec, tunes_flash_attn
        self._options = options = spec.recipe.recipe_options
        self._notes = [*spec.notes, *filter(None, [unused_gpu_warning(present)])]
        self._host = next(device for device in present if device.kind == "cpu")
        present = with_known_memory(present, self._host.free_bytes)
        tensors = read_model_header(spec.main_path).tensor_bytes
        self._config = target_offload(options, present, tensors, self._notes)
        self._draft_config = draft_offload(spec.recipe, present, self._config)
        margin = GPU_MARGIN if options.gpu_margin_mb is None else options.gpu_margin_mb << 20
        devices = tuple(dict.fromkeys((*self._config.devices, *self._draft_config.devices)))
        self._budget = Budget(devices, self._host.free_bytes, margin)
        if spec.memory_limit is not None:
            self._budget = replace(self._budget, limit=spec.memory_limit)
        self._static = static = needs_static_shapes(options, self._config.devices)
        runs = stack.enter_context(closing(checked_dry_runs(spec, self._notes, static=static)))
        self._runs, self._tensors = runs, runs.target.tensors

        speculation = spec.recipe.speculative_config
        self._draft_max = max(speculation.for_drafter(name).draft_max for name in DRAFTERS)
        if static and "none" in speculation.spec_types:
            self._draft_max = 0
        self._learns, self._learner_bytes = learns, learner_bytes(runs.target.model.vocabulary.size)
        self._settings = self._first_settings()
        self._goal = self._context_goal()
        self._cell_bytes = cell_bytes(runs.target.model, self._settings)
        self._drafts = dict.fromkeys(runs.loaders, Layout())
        self._measured: dict[object, Sizes] = {}

    def plan(self) -> LoadPlan:
        self._refuse_hopeless_context()
        whole = self._offloader(self._settings).arrange(0, self._goal.needed)[0]
        if whole.devices and not self._static:
            self._notes += self._check_flash_attn(whole)
        for loader in self._runs.drafts:
            self._drafts[loader] = self._fit_draft(loader, whole)

        share = self._options.expert_cache_cpu_share
        settings = replace(
            self._settings,
            expert_cache_bytes=(self._options.expert_cache_mb or 0) << 20,
            # Any share but 0 takes the same buffers.
            expert_cache_cpu_share=0.5 if share is None else share,
        )
        found, settings, cached = self._fit_experts(self._fit(settings), settings)
        plan = self._finish(found, settings)
        if cached:
            with_cache = self._finish(cached.found, cached.settings)
            return replace(
                with_cache, without_expert_cache=plan, least_cache_gain=cached.least_gain
            )
        if plan.settings.expert_cache_bytes:
            settings = replace(settings, expert_cache_bytes=0)
            footprint = self._footprint(settings, found.layout, found.context_size)
            without = self._finish(replace(found, footprint=footprint), settings)
            return replace(plan, without_expert_cache=without)
        return plan

    def _fit(self, settings: ContextSettings) -> Fit:
        name, offloader = self._spec.main_path.name, self._offloader(settings)
        return fit(name, offloader, self._goal, may_page=self._may_page())

    def _fit_experts(
        self, found: Fit, settings: ContextSettings
    ) -> tuple[Fit, ContextSettings, CachedFit | None]:
        options, model, tensors = self._options, self._runs.target.model, self._tensors
        if self._static or not (
            found.layout.uploads_experts and tensors.cpu_moe_layers(found.layout)
        ):
            return found, settings, None
        cost = TaskCost.of(model, tensors, settings.batch_threads)
        fitter = ExpertFitter(
            tensors, self._config, self._budget, self._goal, cost, self._footprint, self._fit
        )
        may_cache = (
            options.expert_cache_mb is None
            and options.split_mode not in ("row", "tensor")
            and found.layout.gpu_layers == tensors.layers
            and not found.paged
            and tensors.has_cacheable_experts(found.layout)
            and all(device.uploads_experts for device in self._config.devices)
        )
        if options.ubatch_size is None:
            found, settings = fitter.widen(found, settings, options.batch_size, may_cache=may_cache)
        return found, settings, fitter.add_cache(found, settings) if may_cache else None

    def _finish(self, found: Fit, settings: ContextSettings) -> LoadPlan:
        runs, budget, tensors = self._runs, self._budget, self._tensors
        notes = self._notes + shortfalls(
            self._spec, found, self._goal, self._config, tensors, budget
        )
        for loader, layout in self._drafts.items():
            notes += loader.notes(found.context_size)
            if draft := runs.drafts.get(loader):
                notes += filter(None, [draft_note(draft.tensors, layout, self._draft_config)])

        def placement(settings: ContextSettings) -> Placement:
            sizes, devices = self._sizes(found.layout, settings), (*budget.devices, self._host)
            return replace(
                describe(found, self._goal, tensors, sizes, self._drafts, devices),
                flash_attn=settings.flash_attn,
                notes=tuple(notes),
                ubatch_size=min(settings.ubatch_rows, settings.cells),
            )

        settings = self._final_settings(found, settings)
        unfused = replace(settings, flash_attn=False)
        may_tune = self._tunes_flash_attn and not found.layout.devices and not self._static
        may_tune = may_tune and self._spare(found, unfused) >= 0
        spare = self._spare(found, settings)
        further = int(_LEARNERS_SHARE * max(0, spare)) // self._learner_bytes
        return LoadPlan(
            placement(settings),
            found.layout,
            settings,
            self._static,
            self._drafts,
            self._cell_bytes,
            spare,
            min(1 + further, _MOST_LEARNERS) if self._learns else 0,
            placement(unfused) if may_tune else None,
        )

    def _first_settings(self) -> ContextSettings:
        model, draft_max = self._runs.target.model, self._draft_max
        settings = context_settings(model, self._options, draft_max, static=self._static)
        if not model.recurrent or not draft_max:
            return settings
        each = cache_bytes(model, replace(settings, snapshots=1)) - cache_bytes(model, settings)
        room = sum(map(self._budget.room, self._config.devices)) or self._budget.host_free
        affordable = int(min(_SNAPSHOT_BYTES, _SNAPSHOT_SHARE * room)) // max(each, 1)
        return replace(settings, snapshots=min(draft_max, _MOST_SNAPSHOTS, affordable))

    def _context_goal(self) -> ContextGoal:
        if size := self._options.ctx_size:
            return ContextGoal(size, size, size, fixed=True)
        wanted = self._runs.target.model.trained_context or ASSUMED_CONTEXT
        agent, moe = agent_context(self._spec.recipe), bool(self._tensors.moe_layers)
        needed = min(wanted, agent or (AGENT_CONTEXT if moe else _DENSE_CONTEXT))
        # A token reads few of the experts, so paging slows them far less than dense weights.
        return ContextGoal(
            wanted, needed, min(needed, AGENT_CONTEXT if agent and moe else SHORT_CONTEXT)
        )

    def _refuse_hopeless_context(self) -> None:
        """Even a dry run keeps a record of each cell, so a mistyped size must not reach one."""
        needed = self._goal.needed * self._cell_bytes
        free = self._budget.host_free + sum(device.free_bytes for device in self._budget.devices)
        if self._goal.fixed and needed > free:
            raise ModelLoadError(
                f"Too little memory for {self._spec.main_path.name}: the cache for a context of "
                f"{self._goal.needed} tokens takes {needed / GIBIBYTE:.1f} GiB, and "
                f"{free / GIBIBYTE:.1f} GiB is free in all. Lower ctx_size."
            )

    def _sized(self, settings: ContextSettings, layout: Layout, context: int) -> ContextSettings:
        # Static passes write their padding into cells of their own.
        padding = settings.batch_rows if self._static else 0
        # llama.cpp refuses a cache of experts to a model that has no use for one.
        caches = self._tensors.has_cacheable_experts(layout)
        return replace(
            settings,
            cells=max(context, _LEAST_CELLS) + padding,
            candidate_rows=self._candidate_rows(layout),
            expert_cache_bytes=settings.expert_cache_bytes * caches,
        )

    def _sizes(
        self, layout: Layout, settings: ContextSettings, drafts: Mapping[WeightsLoader, Layout] = {}
    ) -> Sizes:
        drafts = {**self._drafts, **drafts}
        shape = settings.cells, settings.ubatch_rows, settings.expert_cache_bytes
        key = layout, shape, settings.flash_attn, *drafts.values()
        if key not in self._measured:
            sizes = self._runs.measure(layout, settings, drafts)
            self._measured[key] = replace(sizes, learned_bytes=self._learned_bytes())
        return self._measured[key]

    def _learned_bytes(self) -> int:
        spec_types, start = self._spec.recipe.speculative_config.spec_types, self._spec.head_start
        runs = DRAFTERS["learned"].runs(spec_types, grammar=False)
        return self._learns * (runs + bool(start and start.is_file())) * self._learner_bytes

    def _footprint(self, settings: ContextSettings, layout: Layout, context: int) -> Footprint:
        return self._sizes(layout, self._sized(settings, layout, context)).total

    def _offloader(self, settings: ContextSettings) -> Offloader:
        measure = partial(self._footprint, settings)
        return Offloader(self._tensors, self._config, self._budget, measure)

    def _check_flash_attn(self, layout: Layout) -> list[str]:
        if not self._settings.flash_attn or self._runs.supports_flash_attn(layout, self._settings):
            return []
        lack = f"{layout.device_name} has no flash attention for this model"
        if self._options.flash_attn or self._options.batch_invariant:
            return [f"{lack}, so the CPU computes it. Leave flash_attn out."]
        self._settings = replace(self._settings, flash_attn=False)
        return [f"{lack}, so it is off, and a long context takes more memory."]

    def _fit_draft(self, loader: WeightsLoader, whole: Layout) -> Layout:
        """`whole` is the target with nothing spilled."""
        settings, context = self._settings, self._goal.needed

        def measure(layout: Layout, context: int) -> Footprint:
            sized = self._sized(settings, whole, context)
            return self._sizes(whole, sized, {loader: layout}).drafts[loader]

        def target_alone(layout: Layout) -> Footprint:
            return self._sizes(layout, self._sized(settings, layout, context)).target

        tensors, target = self._runs.drafts[loader].tensors, self._offloader(settings)
        return fit_draft(tensors, self._draft_config, measure, target, target_alone, context)

    def _may_page(self) -> bool:
        if self._options.mlock or self._options.mmap is False:
            return False
        left = memory.address_space_left()
        # A mapping takes address space in full, so under such a limit it saves nothing.
        return left is None or left > self._budget.host_free + self._runs.target.model.weight_bytes

    def _candidate_rows(self, layout: Layout) -> int:
        home = self._tensors.homes(layout)[-1]
        output = next((device for device in layout.devices if device.name == home), None)
        picks = output and output.picks_candidates and not self._static
        # Medusa heads read whole rows of logits.
        picks = picks and all(loader.runs_in_llama for loader in self._drafts)
        return min(self._draft_max, _MOST_CANDIDATE_DRAFTS) + 1 if picks else 0

    def _final_settings(self, found: Fit, settings: ContextSettings) -> ContextSettings:
        devices, tensors = found.layout.devices, self._tensors
        return replace(
            self._sized(settings, found.layout, found.context_size),
            idle_cells_are_free=settings.flash_attn
            and all(device.idle_cells_are_free for device in devices),
            captures_graphs=any(device.captures_graphs for device in devices),
            # Any part on the CPU keeps llama_decode's thread.
            asynchronous=found.layout.gpu_layers == tensors.layers
            and not tensors.cpu_moe_layers(found.layout),
        )

    def _spare(self, found: Fit, settings: ContextSettings) -> int:
        try:
            footprint = self._sizes(found.layout, settings).total
        except ModelLoadError:
            # Some caches and models need flash attention.
            return -1
        overdrawn = min(0, self._budget.device_slack(found.footprint))
        if self._budget.device_slack(footprint) < overdrawn:
            return -1
        return (self._budget.paged_slack if found.paged else self._budget.host_slack)(footprint)
