"""Loads a whole small model as a drafter."""

from dataclasses import replace

from foredraft.contracts.runner import Runner
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.context import LoadContext
from foredraft.loading.placement import LoadConfig, place
from foredraft.loading.profiling import measure_curve
from foredraft.loading.static_runner import StaticRunner, needs_static_shapes
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.draft_simple import DraftModelDrafter
from foredraft.speculation.vocabulary_check import check_same_vocabulary


def load_draft_model(context: LoadContext) -> Drafter:
    recipe, target, context_size = (
        context.spec.recipe,
        context.target,
        context.placed.fit.context_size,
    )
    options = recipe.recipe_options.model_copy(
        update={"ctx_size": None, "flash_attn": target.settings.flash_attn}
    )
    gpu_layers = recipe.speculative_config.draft_gpu_layers
    static = (
        bool(context.devices) and gpu_layers != 0 and needs_static_shapes(options, context.devices)
    )
    config = LoadConfig(options, context.devices, gpu_layers, 0, static, most_context=context_size)
    placement = place(context.path, config)
    model = placement.load()
    check_same_vocabulary(target.model.vocabulary, model.vocabulary, context.path.name)
    settings = replace(
        placement.settings,
        slots=1 if static else options.parallel,
        spare_branches=0,
        threads=target.settings.threads,
        batch_threads=target.settings.batch_threads,
    )
    runner: Runner = LlamaRunner(model, settings)
    if static:
        runner = StaticRunner(runner, context.path.name)
    if placement.fit.context_size < context_size:
        context.degraded.append(
            f"The draft model holds only {placement.fit.context_size} tokens of context; "
            "longer requests go on without it."
        )
    curve = measure_curve(runner, model, placement)
    return DraftModelDrafter(runner, curve, model.vocabulary.size)
