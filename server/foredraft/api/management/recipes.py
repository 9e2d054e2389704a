"""/v1/recipes, and the model files that a recipe may name."""

import asyncio
from dataclasses import asdict

from fastapi import APIRouter, Request
from pydantic import ConfigDict

from foredraft.api.fields import Body
from foredraft.api.management.applying import apply_changes
from foredraft.api.management.draft_check import DraftVerdict, check_draft
from foredraft.api.management.naming import Json, ModelName, success
from foredraft.api.services import Services
from foredraft.catalog.catalog import Catalog, Entry

router = APIRouter(tags=["Management"])

# A watermark's keys are a secret, as a processor's options may be. A template is long.
_WITHHELD = {"sampling": {"watermark", "processors"}, "recipe_options": {"chat_template"}}


class RecipeChanges(Body):
    """The other keys are a JSON merge patch of the recipe: null removes a setting."""

    model_config = ConfigDict(extra="allow")

    model_name: ModelName


class DraftQuestion(Body):
    model_name: ModelName
    draft_model: ModelName


@router.get("/v1/recipes")
async def list_recipes(request: Request) -> Json:
    """Every recipe, downloaded or not, and the files that could not be read as one."""
    catalog = Services.of(request).catalog

    def listing() -> Json:
        return {
            "object": "list",
            "data": [_card(catalog, entry) for entry in catalog.entries()],
            "broken": [{"path": str(f.path), "message": f.message} for f in catalog.faults()],
        }

    return await asyncio.to_thread(listing)


@router.get("/v1/recipes/{model_name:path}")
async def retrieve_recipe(request: Request, model_name: str) -> Json:
    services = Services.of(request)
    catalog, name = services.catalog, services.pool.canonical(model_name)
    return await asyncio.to_thread(lambda: _card(catalog, catalog.find(name)))


@router.post("/v1/recipes")
async def save_recipe(request: Request, body: RecipeChanges) -> Json:
    """Writes a user recipe. A loaded model is reloaded first; if that fails, nothing changes."""
    name = Services.of(request).pool.canonical(body.model_name)
    name = await apply_changes(request, name, body.model_extra or {}, load=False, save=True)
    return success(f"Saved recipe: {name}", recipe=await retrieve_recipe(request, name))


@router.get("/v1/checkpoints")
async def list_checkpoints(request: Request) -> Json:
    """The GGUFs on disk, each under the name that a recipe gives it."""
    found = await asyncio.to_thread(Services.of(request).catalog.local_ggufs)
    data = [{"checkpoint": f.checkpoint, "file": f.path.name, "size": f.size} for f in found]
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


def _card(catalog: Catalog, entry: Entry) -> Json:
    return {
        **entry.recipe.model_dump(mode="json", exclude=_WITHHELD),
        "origin": entry.origin,
        "description": entry.description,
        "size": entry.size_gb,
        "downloaded": catalog.is_downloaded(entry.recipe),
        "warnings": entry.warnings,
    }
