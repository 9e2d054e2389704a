"""/v1/checkpoints: the GGUFs on disk, and whether one can be a model or draft for one."""

import asyncio
import functools
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from foredraft.api.services import Services
from foredraft.api.serving.fields import Body
from foredraft.catalog.catalog import Catalog
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.workers.preflight import vocabulary_mismatch

router = APIRouter(tags=["Management"])

ModelName = Annotated[str, Field(min_length=1, max_length=512)]

# Each draft token costs a pass of the draft model, whether or not it is accepted.
_LARGEST_USEFUL_SHARE = 0.4


@dataclass(frozen=True)
class DraftVerdict:
    verdict: Literal["compatible", "incompatible", "head", "not_downloaded", "unchecked"]
    message: str
    # Why a compatible draft is still a poor choice.
    warning: str | None = None


class DraftQuestion(Body):
    model_name: ModelName
    draft_model: ModelName


@router.get("/v1/checkpoints")
async def list_checkpoints(request: Request) -> dict[str, Any]:
    """The GGUFs on disk, each under the name that a recipe gives it."""
    data = await asyncio.to_thread(_listing, Services.of(request).catalog)
    return {"object": "list", "data": data}


@router.post("/v1/checkpoints/check_draft")
async def check_draft_for_model(request: Request, body: DraftQuestion) -> dict[str, Any]:
    """Whether `draft_model` can draft for the model. It downloads and changes nothing."""
    services = Services.of(request)
    catalog, name = services.catalog, services.pool.canonical(body.model_name)

    def check() -> DraftVerdict:
        catalog.check_remote_checkpoint(body.draft_model)
        draft = catalog.locate_checkpoint(body.draft_model)
        target = catalog.locate_checkpoint(catalog.find(name).recipe.checkpoints.main)
        if draft is None:
            return DraftVerdict("not_downloaded", "The draft is not on disk.")
        if target is None:
            return DraftVerdict("unchecked", "It will be checked once the model is downloaded.")
        return check_draft(target, draft)

    return asdict(await asyncio.to_thread(check))


def _listing(catalog: Catalog) -> list[dict[str, Any]]:
    users: defaultdict[Path, list[str]] = defaultdict(list)
    for entry in catalog.entries():
        if path := catalog.locate_checkpoint(entry.recipe.checkpoints.main):
            users[path.resolve()].append(entry.id)
    return [
        {
            "checkpoint": file.checkpoint,
            "file": file.label or file.path.name,
            "size": file.size,
            "kind": facts_of(file.path, brief=True).kind,
            "used_by": users[file.path.resolve()],
        }
        for file in catalog.local_ggufs()
    ]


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
