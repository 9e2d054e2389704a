"""/v1/recipes."""

import asyncio
import contextlib

from fastapi import APIRouter, Request

from foredraft.api.http.call import Call
from foredraft.api.management.changes import RecipeChanges, apply_changes, success
from foredraft.api.management.downloads import Download
from foredraft.api.management.pull import incomplete
from foredraft.api.services import Services
from foredraft.api.serving.fields import Json
from foredraft.catalog.catalog import Catalog, Entry
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.catalog.files.model_files import running_checkpoints
from foredraft.catalog.validation import printable

router = APIRouter(tags=["Management"])

# A watermark's keys are a secret, as a processor's options may be. A template is long.
_WITHHELD = {"sampling": {"watermark", "processors"}, "recipe_options": {"chat_template"}}


@router.get("/v1/recipes")
async def list_recipes(request: Request) -> Json:
    """Every recipe, downloaded or not, and the files that could not be read as one."""
    services = Services.of(request)
    catalog, downloads = services.catalog, services.downloads.listed()
    await _clear_stale_failures(services)

    def listing() -> Json:
        # The fault of a broken file may quote any of it.
        faults = catalog.faults() if (is_admin := Call.of(request.scope).caller.is_admin) else ()
        pending = [each.recipe for each in downloads.values() if not each.error]
        entries = {recipe.model_name: Entry(recipe, "user") for recipe in pending}
        entries |= {entry.id: entry for entry in catalog.entries(pending)}
        cards = [_card(catalog, e, downloads.get(e.id), brief=True) for e in entries.values()]
        return {
            "object": "list",
            "data": cards,
            "hidden": list(catalog.hidden()) if is_admin else [],
            "broken": [
                {"path": printable(str(f.path)), "message": printable(f.message)} for f in faults
            ],
        }

    return await asyncio.to_thread(listing)


@router.get("/v1/recipes/{model_name:path}")
async def retrieve_recipe(request: Request, model_name: str) -> Json:
    services = Services.of(request)
    catalog, name = services.catalog, services.pool.canonical(model_name)
    entry = await asyncio.to_thread(catalog.find, name)
    return await asyncio.to_thread(_card, catalog, entry, services.downloads.listed().get(entry.id))


@router.post("/v1/recipes")
async def save_recipe(request: Request, body: RecipeChanges) -> Json:
    """Writes a user recipe. Settings that the model cannot load with are refused."""
    name = Services.of(request).pool.canonical(body.model_name)
    Call.of(request.scope).manage("save", name)
    name = await apply_changes(request, name, body.model_extra or {}, load=False, save=True)
    return success(f"Saved recipe: {name}", recipe=await retrieve_recipe(request, name))


def _card(catalog: Catalog, entry: Entry, download: Download | None, brief: bool = False) -> Json:
    spec = catalog.locate(entry.recipe, brief=brief)
    recipe = spec.recipe if spec else entry.recipe
    sections = ("recipe_options", "sampling", "speculative_config")
    return {
        **recipe.model_dump(mode="json", exclude=_WITHHELD),
        "explicit": {key: sorted(getattr(entry.recipe, key).model_fields_set) for key in sections},
        "set_by_command": catalog.flags_at_start(entry.id),
        "origin": entry.origin,
        "source": entry.source,
        "description": entry.description,
        "size": entry.size_gb,
        "downloaded": spec is not None,
        "download": download.described() if download else incomplete(catalog, entry),
        "missing": catalog.missing_files(recipe),
        "reads_images": bool(spec.mmproj_path if spec else recipe.checkpoints.mmproj),
        "has_experts": facts_of(spec.main_path, brief=brief).has_experts if spec else None,
        "warnings": entry.warnings,
    }


async def _clear_stale_failures(services: Services) -> None:
    """A model is no longer called failed once its recipe or one of its files has changed."""
    pool = services.pool
    for status in pool.statuses():
        if status.state != "failed" or status.failed_at is None:
            continue
        changed_at = await asyncio.to_thread(_changed_at, services.catalog, status.name)
        # A load may have begun while the disk was read.
        if changed_at > status.failed_at and pool.status(status.name).state == "failed":
            await pool.unload(status.name)


def _changed_at(catalog: Catalog, name: str) -> float:
    if (entry := catalog.get(name)) is None:
        return 0.0
    latest = 0.0
    paths = [entry.path, *map(catalog.locate_checkpoint, running_checkpoints(entry.recipe))]
    for path in filter(None, paths):
        with contextlib.suppress(OSError):
            # A file that is moved into place keeps its mtime. On Windows, ctime is its birth.
            status = path.stat()
            latest = max(latest, status.st_mtime, status.st_ctime)
    return latest
