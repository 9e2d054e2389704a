"""/v1/recipes."""

import asyncio

from fastapi import APIRouter, Request

from foredraft.api.http.call import Call
from foredraft.api.management.applying import apply_changes
from foredraft.api.management.files import facts_of, missing_files
from foredraft.api.management.naming import Json, RecipeChanges, success
from foredraft.api.management.repairs import clear_stale_failures
from foredraft.api.services import Services
from foredraft.catalog.catalog import Catalog, Entry

router = APIRouter(tags=["Management"])

# A watermark's keys are a secret, as a processor's options may be. A template is long.
_WITHHELD = {"sampling": {"watermark", "processors"}, "recipe_options": {"chat_template"}}


@router.get("/v1/recipes")
async def list_recipes(request: Request) -> Json:
    """Every recipe, downloaded or not, and the files that could not be read as one."""
    services = Services.of(request)
    catalog = services.catalog
    await clear_stale_failures(services)

    def listing() -> Json:
        # The fault of a broken file may quote any of it.
        faults = catalog.faults() if Call.of(request.scope).caller.is_admin else ()
        return {
            "object": "list",
            "data": [_card(catalog, entry) for entry in catalog.entries()],
            "broken": [{"path": str(f.path), "message": f.message} for f in faults],
        }

    return await asyncio.to_thread(listing)


@router.get("/v1/recipes/{model_name:path}")
async def retrieve_recipe(request: Request, model_name: str) -> Json:
    services = Services.of(request)
    catalog, name = services.catalog, services.pool.canonical(model_name)
    return await asyncio.to_thread(lambda: _card(catalog, catalog.find(name)))


@router.post("/v1/recipes")
async def save_recipe(request: Request, body: RecipeChanges) -> Json:
    """Writes a user recipe. Settings that the model cannot load with are refused."""
    name = Services.of(request).pool.canonical(body.model_name)
    Call.of(request.scope).manage("save", name)
    name = await apply_changes(request, name, body.model_extra or {}, load=False, save=True)
    return success(f"Saved recipe: {name}", recipe=await retrieve_recipe(request, name))


def _card(catalog: Catalog, entry: Entry) -> Json:
    spec = catalog.locate(entry.recipe)
    recipe = spec.recipe if spec else entry.recipe
    sections = ("recipe_options", "sampling", "speculative_config")
    return {
        **recipe.model_dump(mode="json", exclude=_WITHHELD),
        "explicit": {key: sorted(getattr(entry.recipe, key).model_fields_set) for key in sections},
        "origin": entry.origin,
        "description": entry.description,
        "size": entry.size_gb,
        "downloaded": spec is not None,
        "missing": missing_files(catalog, recipe),
        "reads_images": bool(spec.mmproj_path if spec else recipe.checkpoints.mmproj),
        "has_experts": facts_of(spec.main_path).has_experts if spec else None,
        "warnings": entry.warnings,
    }
