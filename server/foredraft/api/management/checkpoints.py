"""/v1/checkpoints: the model files that a recipe may name."""

import asyncio
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from fastapi import APIRouter, Request

from foredraft.api.management.draft_check import DraftVerdict, check_draft
from foredraft.api.management.files import facts_of
from foredraft.api.management.naming import Json, ModelName
from foredraft.api.services import Services
from foredraft.api.serving.fields import Body
from foredraft.catalog.catalog import Catalog

router = APIRouter(tags=["Management"])


class DraftQuestion(Body):
    model_name: ModelName
    draft_model: ModelName


@router.get("/v1/checkpoints")
async def list_checkpoints(request: Request) -> Json:
    """The GGUFs on disk, each under the name that a recipe gives it."""
    data = await asyncio.to_thread(_listing, Services.of(request).catalog)
    return {"object": "list", "data": data}


@router.post("/v1/checkpoints/check_draft")
async def check_draft_for_model(request: Request, body: DraftQuestion) -> Json:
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


def _listing(catalog: Catalog) -> list[Json]:
    users: defaultdict[Path, list[str]] = defaultdict(list)
    for entry in catalog.entries():
        if path := catalog.locate_checkpoint(entry.recipe.checkpoints.main):
            users[path.resolve()].append(entry.id)
    return [
        {
            "checkpoint": file.checkpoint,
            "file": file.path.name,
            "size": file.size,
            "kind": facts_of(file.path).kind,
            "used_by": users[file.path.resolve()],
        }
        for file in catalog.local_ggufs()
    ]
