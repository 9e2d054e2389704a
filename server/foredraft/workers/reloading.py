"""Which changes of a recipe need a new process."""

from typing import Any

from foredraft.contracts.recipe import Recipe

# Each request carries its sampling and its draft bounds, and the pool itself reads the others.
_FIXED_SPECULATION = {"spec_type", "draft_model", "draft_device", "draft_gpu_layers"}
_READ_BY_THE_SERVER = {"idle_unload_seconds"}


def needs_reload(old: Recipe, new: Recipe) -> bool:
    return _fixed_at_load(old) != _fixed_at_load(new)


def _fixed_at_load(recipe: Recipe) -> tuple[Any, ...]:
    options, speculation = recipe.recipe_options, recipe.speculative_config
    return (
        recipe.model_name,
        recipe.checkpoints,
        recipe.labels,
        options.model_dump(exclude=_READ_BY_THE_SERVER),
        # The load checks that they can be imported.
        [processor.name for processor in recipe.sampling.processors],
        speculation.model_dump(include=_FIXED_SPECULATION),
        # It sets the width of static shapes, and 0 leaves the drafters out.
        speculation.draft_max if options.static_shapes else speculation.draft_max > 0,
    )
