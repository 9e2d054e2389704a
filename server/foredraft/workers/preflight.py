"""What can be known of a model without loading it: where it would go, and what is wrong."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foredraft.children.child import run_in_child
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.placement import Placement
from foredraft.contracts.recipe import Recipe


def plan_model(spec: ModelSpec, reclaim: Sequence[Placement] = ()) -> Placement:
    """Blocks for a few seconds. The memory that `reclaim` holds counts as free.

    Raises what the load would, where that can be known.
    """
    what = f"planned model '{spec.recipe.model_name}'"
    generates = spec.recipe.recipe_options.task == "generate"
    module = "foredraft.loading.check" if generates else "foredraft.pooling.loader"
    placement: Placement = run_in_child(what, f"{module}:plan", spec, reclaim)
    return placement


def check_before_loading(spec: ModelSpec, engine_factory: str) -> None:
    """Blocks, and raises if the load is sure to fail."""
    run_in_child(f"checked model '{spec.recipe.model_name}'", _check, spec, engine_factory)


def _check(spec: ModelSpec, engine_factory: str) -> None:
    module = importlib.import_module(engine_factory.partition(":")[0])
    if check := getattr(module, "check_spec", None):
        check(spec)


def vocabulary_mismatch(target: Path, draft: Path) -> str:
    """Blocks. Why the draft cannot draft for the target, or "" if it can."""
    return str(run_in_child(f"read the tokenizer of {draft}", _compare, target, draft))


def _compare(target: Path, draft: Path) -> str:
    from foredraft.llama.vocabulary import LlamaVocabulary
    from foredraft.speculation.vocabulary_check import check_same_vocabulary

    try:
        check_same_vocabulary(LlamaVocabulary.open(target), LlamaVocabulary.open(draft), draft.name)
    except ModelLoadError as error:
        return str(error)
    return ""


# Each request carries its sampling and its draft bounds, and the pool itself reads the others.
_FIXED_SPECULATION = {"spec_type", "draft_model", "draft_device", "draft_gpu_layers"}
_READ_BY_THE_SERVER = {"idle_unload_seconds", "idle_prefill"}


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
