"""/v1/checkpoints: the GGUFs on disk, and whether one can be a model or draft for one."""

import asyncio
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import Field

from foredraft.api.services import Services
from foredraft.api.serving.fields import Body
from foredraft.catalog.catalog import Catalog
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.workers.preflight import DraftVerdict, check_draft

router = APIRouter(tags=["Management"])

ModelName = Annotated[str, Field(min_length=1, max_length=512)]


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
