"""/v1/hub: a search of Hugging Face, and whether a repository's GGUFs would fit this machine."""

import asyncio
import shutil
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from foredraft.api.services import Services
from foredraft.api.serving.fields import Json
from foredraft.catalog.checkpoint import HubCheckpoint
from foredraft.catalog.files.model_files import parsed
from foredraft.catalog.files.store import hub_cache_folder
from foredraft.children.child import run_in_child
from foredraft.children.protocol import Limits
from foredraft.contracts.errors import DownloadError, InvalidRequestError

router = APIRouter(tags=["Management"])

Words = Annotated[str, Query(min_length=1, max_length=512)]

# The Hub's client sets no time limit on a search.
_LIMITS = Limits(seconds=30)


@router.get("/v1/hub/models")
async def search_hub(search: Words) -> Json:
    """Repositories of GGUFs whose names have these words, the most downloaded first."""
    return {"object": "list", "data": await asyncio.to_thread(_ask_hub, "search", search)}


@router.get("/v1/hub/files")
async def list_quantizations(request: Request, checkpoint: Words) -> Json:
    """A repository's models, each with its size and whether its weights would fit."""
    services = Services.of(request)
    if not isinstance(source := parsed(checkpoint), HubCheckpoint):
        raise InvalidRequestError("Name a repository on Hugging Face, as org/repo.", "checkpoint")
    statuses, budget = services.pool.statuses(), services.pool.memory_budget
    pinned = [each for each in statuses if each.recipe and each.recipe.pinned]
    placements = (each.info.placement for each in statuses if each.info and each not in pinned)
    evictable = list(filter(None, placements))
    limit = budget and budget - sum(each.memory_bytes for each in pinned)

    def look() -> Json:
        offered: Json = _ask_hub("offers", source)
        models = offered["quantizations"]
        fits = run_in_child(
            "listed the devices",
            "foredraft.loading.fit.estimate:on_this_machine",
            [each["size"] for each in models],
            evictable,
            limit,
        )
        cache = hub_cache_folder()
        free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
        for model, (fit, spare) in zip(models, fits, strict=True):
            downloaded = services.catalog.locate_checkpoint(model["checkpoint"]) is not None
            model |= {"fit": fit, "spare_bytes": spare, "downloaded": downloaded}
            model["fits_disk"] = downloaded or model["size"] <= free
        return offered

    return await asyncio.to_thread(look)


def _ask_hub(function: str, argument: object) -> Any:
    return run_in_child(
        "asked Hugging Face",
        f"foredraft.catalog.hub_search:{function}",
        argument,
        limits=_LIMITS,
        fails_as=DownloadError,
    )
