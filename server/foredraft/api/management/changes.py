"""Finds the recipe that a request means, and puts its changes into force or leaves the old ones."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from pydantic import ConfigDict

from foredraft.api.http.call import Call
from foredraft.api.management.checkpoints import ModelName
from foredraft.api.management.downloads import Download
from foredraft.api.services import Services
from foredraft.api.serving.fields import Body, Json
from foredraft.catalog.catalog import Catalog
from foredraft.catalog.files.model_files import running_draft
from foredraft.catalog.progress import Progress
from foredraft.contracts.errors import (
    InvalidRequestError,
    OverloadedError,
    RecipeError,
    RequestCancelledError,
)
from foredraft.contracts.recipe import Recipe
from foredraft.workers.pool import ModelPool
from foredraft.workers.preflight import needs_reload, refuse_unfit_files

_LOCKS: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
# The models that were told to unload while a save held their lock.
_UNLOADED_MEANWHILE: set[str] = set()


class RecipeChanges(Body):
    """The other keys are a JSON merge patch of the recipe: null removes a setting."""

    model_config = ConfigDict(extra="allow")

    model_name: ModelName


@dataclass(frozen=True)
class Wanted:
    """`recipe` already has `changes` applied. Nothing has been written."""

    recipe: Recipe
    changes: Json
    is_new: bool

    @property
    def name(self) -> str:
        return self.recipe.model_name


def find_wanted(catalog: Catalog, model_name: str, changes: Json) -> Wanted:
    """Blocks. `model_name` is a recipe's id, a checkpoint, or a new id if `changes` has one."""
    if not changes.keys() & {"checkpoint", "checkpoints"}:
        entry = catalog.resolve_remote(model_name)
        if catalog.get(model_name) is None:
            changes = {"checkpoints": {"main": entry.recipe.checkpoints.main}, **changes}
        elif not changes:
            return Wanted(entry.recipe, {}, is_new=False)
        model_name = entry.id
    recipe = catalog.preview(model_name, changes).recipe
    existing = catalog.get(model_name)
    if existing is not None and existing.recipe.checkpoints != recipe.checkpoints:
        raise InvalidRequestError(
            f"The recipe '{existing.id}' already means {existing.recipe.checkpoints.main}. "
            "Choose another model_name, or change the recipe with POST /v1/recipes.",
            "model_name",
        )
    return Wanted(recipe, changes, is_new=existing is None)


def success(message: str, **details: Any) -> Json:
    """Lemonade's answer to a command."""
    return {"status": "success", "message": message, **details}


def change_lock(name: str) -> asyncio.Lock:
    """Two changes at once could leave one of them serving and the other on disk."""
    return _LOCKS.setdefault(name, asyncio.Lock())


async def unload_model(pool: ModelPool, name: str) -> bool:
    """It does not wait for a save that is running, which may be waiting for a download."""
    if change_lock(name).locked():
        _UNLOADED_MEANWHILE.add(name)
    return await pool.unload(name)


@contextlib.asynccontextmanager
async def _changing(pool: ModelPool, name: str, *, load: bool) -> AsyncGenerator[None, None]:
    async with change_lock(name):
        _UNLOADED_MEANWHILE.discard(name)
        try:
            yield
        finally:
            if name in _UNLOADED_MEANWHILE and not load:
                await pool.unload(name)


async def apply_changes(
    request: Request, model_name: str, changes: Json, *, load: bool, save: bool
) -> str:
    """A loaded model takes the changes even without `load`. Returns the recipe's id."""
    services = Services.of(request)
    catalog, pool = services.catalog, services.pool
    name = (await asyncio.to_thread(catalog.preview, model_name, changes)).id
    async with _changing(pool, name, load=load):
        recipe = (await asyncio.to_thread(catalog.preview, name, changes)).recipe
        if save and (missing := await asyncio.to_thread(catalog.missing_files, recipe)):
            raise InvalidRequestError(f"{missing[0]} does not exist. Put it back, or name another.")
        saved = await asyncio.to_thread(catalog.get, name)
        before = saved.recipe if saved else None
        status = pool.status(name)
        in_force = status.recipe
        if recipe == in_force:
            await pool.load(recipe)
        elif load or in_force is not None:
            if in_force is None or needs_reload(in_force, recipe):
                await _fetch_and_check(request, recipe, before)
            is_wanted = load or name not in _UNLOADED_MEANWHILE
            await (pool.replace(recipe) if is_wanted else pool.trial(recipe))
        elif await _needs_trial(catalog, recipe, None if status.state == "failed" else before):
            await _fetch_and_check(request, recipe, before)
            await pool.trial(recipe)
        if save:
            try:
                await asyncio.to_thread(catalog.save, name, changes)
            except RecipeError:
                if in_force is not None:
                    await pool.replace(in_force)
                raise
        if pool.status(name).state == "failed":
            await pool.unload(name)
    return name


async def _fetch_and_check(request: Request, recipe: Recipe, before: Recipe | None) -> None:
    catalog, downloads = Services.of(request).catalog, Services.of(request).downloads
    draft = running_draft(recipe)
    # A model runs without a draft that cannot be had, but whoever names one must hear of that.
    if draft and not (before and draft == running_draft(before)):
        alone = await asyncio.to_thread(catalog.remote_checkpoint, draft)
        await wait_for_download(request, downloads.start(alone.recipe, main_only=True))
    await wait_for_download(request, downloads.start(recipe))
    if spec := await asyncio.to_thread(catalog.locate, recipe):
        await asyncio.to_thread(refuse_unfit_files, spec)


async def _needs_trial(catalog: Catalog, recipe: Recipe, trusted: Recipe | None) -> bool:
    """A model that is not on disk cannot be tried, and saving its settings downloads nothing."""
    if trusted is not None and not needs_reload(trusted, recipe):
        return False
    return await asyncio.to_thread(catalog.locate_checkpoint, recipe.checkpoints.main) is not None


async def download_progress(request: Request, download: Download) -> AsyncGenerator[Progress, None]:
    async for reports in download.progress():
        if not download.ended.is_set():
            if Call.of(request.scope).client_left:
                raise RequestCancelledError("The client left during the download, which goes on.")
            if Services.of(request).phase == "draining":
                raise OverloadedError("The server is shutting down.")
        for report in reports:
            yield report


async def wait_for_download(request: Request, download: Download) -> None:
    async for _ in download_progress(request, download):
        pass
