"""POST /v1/load, /v1/unload, /v1/delete and /v1/plan."""

import asyncio
import weakref
from dataclasses import asdict

from fastapi import APIRouter, Request
from pydantic import ConfigDict, Field

from foredraft.api.http.call import Call
from foredraft.api.management.changes import (
    RecipeChanges,
    apply_changes,
    change_lock,
    find_wanted,
    success,
    unload_model,
    wait_for_download,
)
from foredraft.api.management.checkpoints import ModelName
from foredraft.api.management.stats import model_stats
from foredraft.api.services import Services
from foredraft.api.serving.fields import Body, Json
from foredraft.catalog.catalog import Removal
from foredraft.catalog.recipe_reader import OPTION_KEYS
from foredraft.contracts.errors import (
    InvalidRequestError,
    NotDownloadedError,
    RequestCancelledError,
)
from foredraft.workers.pool import ModelPool
from foredraft.workers.preflight import needs_reload, plan_model, require_model

router = APIRouter(tags=["Management"])

# Each plan is a process of its own, and a form asks for one whenever a field changes.
_PLAN_LOCKS: weakref.WeakValueDictionary[ModelPool, asyncio.Lock] = weakref.WeakValueDictionary()


class LoadRequest(Body):
    """As in Lemonade, a key of `recipe_options`, such as `ctx_size`, may stand at the top."""

    model_config = ConfigDict(extra="allow")

    model_name: ModelName
    save_options: bool = Field(False, description="Keeps these settings in the user's recipe.")
    recipe_options: Json | None = None
    sampling: Json | None = None
    speculative_config: Json | None = None

    def changes(self) -> Json:
        flat = {key: value for key, value in (self.model_extra or {}).items() if key in OPTION_KEYS}
        sections = {
            "recipe_options": flat | (self.recipe_options or {}),
            "sampling": self.sampling,
            "speculative_config": self.speculative_config,
        }
        return {name: section for name, section in sections.items() if section}


class UnloadRequest(Body):
    model_name: ModelName | None = Field(None, description="Absent: every model.")


class DeleteRequest(Body):
    model_name: ModelName
    dry_run: bool = Field(False, description="Says what would be deleted, and changes nothing.")


@router.post("/v1/load")
async def load(request: Request, body: LoadRequest) -> Json:
    """Downloads what is missing, and answers when the model is ready."""
    services = Services.of(request)
    catalog, pool = services.catalog, services.pool
    call, changes = Call.of(request.scope), body.changes()
    wanted = await asyncio.to_thread(find_wanted, catalog, pool.canonical(body.model_name), changes)
    call.manage("load", wanted.name)
    if changes or wanted.is_new:
        # Without a recipe, the model's id would be unknown once it had been unloaded.
        save = body.save_options or wanted.is_new
        await apply_changes(request, wanted.name, wanted.changes, load=True, save=save)
    else:
        if pool.status(wanted.name).recipe is None:
            await wait_for_download(request, services.downloads.start(wanted.recipe))
        await pool.load(wanted.name)
    model = model_stats(pool, wanted.name, call.caller)
    return success(f"Loaded model: {wanted.name}", model=model)


@router.post("/v1/unload")
async def unload(request: Request, body: UnloadRequest | None = None) -> Json:
    """Running requests finish first."""
    pool = Services.of(request).pool
    names = list(dict.fromkeys([*(status.name for status in pool.statuses()), *pool.served]))
    if body is not None and body.model_name is not None:
        name = body.model_name
        names = [name if name in names else (await pool.recipe(name)).model_name]
    Call.of(request.scope).manage("unload", ",".join(names))
    were_loaded = await asyncio.gather(*(unload_model(pool, name) for name in names))
    unloaded = [name for name, was in zip(names, were_loaded, strict=True) if was]
    message = f"Unloaded: {', '.join(unloaded)}" if unloaded else "Nothing to unload"
    return success(message, unloaded=unloaded)


@router.post("/v1/delete")
async def delete(request: Request, body: DeleteRequest) -> Json:
    """Unloads the model, and removes its recipe and the files that were fetched for it alone."""
    services = Services.of(request)
    name = services.pool.canonical(body.model_name)
    if body.dry_run:
        removal = await asyncio.to_thread(services.catalog.removal, name)
    else:
        removal = await delete_model(request, name)
    return success(
        f"{'Would delete' if body.dry_run else 'Deleted'} model: {removal.id}",
        deleted=[str(path) for path in removal.deleted],
        kept=removal.kept,
        size=removal.size,
        hidden=removal.hidden is not None,
    )


async def delete_model(request: Request, name: str) -> Removal:
    services = Services.of(request)
    catalog, downloads = services.catalog, services.downloads
    # A new model has no recipe until its download ends.
    is_unsaved = name in downloads.listed() and not await asyncio.to_thread(catalog.get, name)
    name = name if is_unsaved else (await asyncio.to_thread(catalog.removal, name)).id
    Call.of(request.scope).manage("delete", name)
    await downloads.stop(name, "cancel" if is_unsaved else "pause")
    async with change_lock(name):
        await services.pool.forget(name)
        if is_unsaved and not await asyncio.to_thread(catalog.get, name):
            return Removal(name, (), 0, ())
        return await asyncio.to_thread(catalog.remove, name)


@router.post("/v1/plan")
async def plan(request: Request, body: RecipeChanges) -> Json:
    """Where the model would go with these changes. It downloads, loads and saves nothing."""
    services = Services.of(request)
    catalog, pool = services.catalog, services.pool
    name = pool.canonical(body.model_name)
    wanted = await asyncio.to_thread(find_wanted, catalog, name, body.model_extra or {})
    spec = await asyncio.to_thread(catalog.locate, wanted.recipe)
    if spec is None:
        raise NotDownloadedError(f"The files of '{wanted.name}' must be on disk to be planned for.")
    await asyncio.to_thread(require_model, spec.main_path)
    status = pool.status(wanted.name)
    held = status.info.placement if status.info else None
    if held and status.recipe:
        if not needs_reload(status.recipe, wanted.recipe):
            return asdict(held)
        if status.recipe.recipe_options.rpc_servers:
            raise InvalidRequestError(
                "An RPC server takes one client at a time. Unload the model to plan for it."
            )
    async with _PLAN_LOCKS.setdefault(pool, asyncio.Lock()):
        if Call.of(request.scope).client_left:
            raise RequestCancelledError("The client left before its plan was made.")
        return asdict(await asyncio.to_thread(plan_model, spec, [held] if held else []))
