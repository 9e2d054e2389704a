"""What can be known of a model without loading it: where it would go, and what is wrong."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.children.child import run_in_child
from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.placement import Placement
from foredraft.contracts.recipe import Recipe

# Each draft token costs a pass of the draft model, whether or not it is accepted.
_LARGEST_USEFUL_SHARE = 0.4


@dataclass(frozen=True)
class DraftVerdict:
    verdict: Literal["compatible", "incompatible", "head", "not_downloaded", "unchecked"]
    message: str
    # Why a compatible draft is still a poor choice.
    warning: str | None = None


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


def require_model(path: Path) -> None:
    if problem := facts_of(path).problem:
        raise InvalidRequestError(problem, "checkpoints.main")


def check_draft(target: Path, draft: Path) -> DraftVerdict:
    """Blocks for about a second."""
    facts = facts_of(draft)
    if facts.kind == "head":
        # It borrows the target's vocabulary, and only a load can tell whether it fits.
        message = f"A trained {facts.architecture} head. Its fit is checked when the model loads."
        return DraftVerdict("head", message)
    try:
        mismatch = facts.problem or _vocabulary_mismatch(
            target, draft, (target.stat().st_mtime_ns, draft.stat().st_mtime_ns)
        )
    except ModelLoadError as error:
        mismatch = str(error)
    if mismatch:
        return DraftVerdict("incompatible", mismatch)
    share = facts.active_bytes / max(1, facts_of(target).active_bytes)
    warning = (
        f"But for each token it reads {share:.0%} as many weights as the model does, so it will "
        "take memory and hardly save time. Choose a much smaller one."
    )
    too_large = share > _LARGEST_USEFUL_SHARE
    return DraftVerdict(
        "compatible", "It shares the model's vocabulary.", warning if too_large else None
    )


def refuse_unfit_files(spec: ModelSpec) -> None:
    require_model(spec.main_path)
    # A head that was only found beside the model is the load's to take or leave.
    if spec.draft_path is None or spec.recipe.speculative_config.draft_model is None:
        return
    checked = check_draft(spec.main_path, spec.draft_path)
    if checked.verdict == "incompatible":
        raise InvalidRequestError(checked.message, "speculative_config.draft_model")


@lru_cache(maxsize=32)
def _vocabulary_mismatch(target: Path, draft: Path, _versions: tuple[int, int]) -> str:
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
