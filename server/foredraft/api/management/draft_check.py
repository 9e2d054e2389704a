"""Says whether a GGUF can draft for a model, before any weights are loaded."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foredraft.api.management.files import facts_of, require_model
from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.workers.preflight import vocabulary_mismatch

# Each draft token costs a pass of the draft model, whether or not it is accepted.
_LARGEST_USEFUL_SHARE = 0.4


@dataclass(frozen=True)
class DraftVerdict:
    verdict: Literal["compatible", "incompatible", "head", "not_downloaded", "unchecked"]
    message: str
    # Why a compatible draft is still a poor choice.
    warning: str | None = None


def check_draft(target: Path, draft: Path) -> DraftVerdict:
    """Blocks for about a second."""
    facts = facts_of(draft)
    if facts.kind == "head":
        # It borrows the target's vocabulary, and only a load can tell whether it fits.
        message = f"A trained {facts.architecture} head. Its fit is checked when the model loads."
        return DraftVerdict("head", message)
    try:
        mismatch = facts.problem or _mismatch(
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


@functools.lru_cache(maxsize=32)
def _mismatch(target: Path, draft: Path, _versions: tuple[int, int]) -> str:
    return vocabulary_mismatch(target, draft)
