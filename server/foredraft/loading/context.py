"""The slots and batches of a model's context."""

from foredraft.contracts.recipe import RecipeOptions
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.loading.measure.threads import thread_counts
from foredraft.loading.static_runner import static_width

# Slots beyond the running requests', for finished conversations; and spare ids for trees.
_IDLE_SLOTS, _SPARE_BRANCHES = 8, 12
_DEFAULT_ROWS = 512
# Each expert sees few of a pass's rows, so a mixture takes more at once, where batch_size allows.
_MIXTURE_ROWS = 1024


def experts_used(model: LlamaModel) -> float:
    """The share of a layer's experts that one token uses. 0 for a dense model."""
    used, experts = map(model.vocabulary.setting, ("expert_used_count", "expert_count"))
    return int(used) / int(experts) if used.isdigit() and experts.strip("0") else 0.0


def context_settings(
    model: LlamaModel, options: RecipeOptions, draft_max: int, *, static: bool
) -> ContextSettings:
    """`draft_max` is the longest draft that it will verify. Its cells are yet to be fitted."""
    parallel = options.parallel
    if model.recurrent or model.window:
        # Here each slot costs a state or a window of its own. Guidance needs two.
        slots, branches = max(parallel, 2), 0
    else:
        slots, branches = 2 * parallel + _IDLE_SLOTS, _SPARE_BRANCHES
    least_rows = max(4 * parallel, slots + branches, 8)
    batch_rows = max(options.batch_size or options.ubatch_size or _DEFAULT_ROWS, least_rows)
    usual_rows = _MIXTURE_ROWS if experts_used(model) else _DEFAULT_ROWS
    ubatch_rows = min(batch_rows, max(options.ubatch_size or usual_rows, least_rows))
    output_rows = max(128, 4 * parallel, 2 * (draft_max + 1))
    if static:
        slots, branches = 1, 0
        batch_rows = ubatch_rows = static_width(options)
        output_rows = batch_rows if draft_max else 1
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
