"""Puts changed settings into force, so that a change which fails leaves the old ones serving."""

import asyncio
import weakref
from functools import partial

from fastapi import Request

from foredraft.api.management.download import download
from foredraft.api.management.draft_check import refuse_unfit_files
from foredraft.api.management.files import missing_files, running_draft
from foredraft.api.management.naming import Json, known
from foredraft.api.services import Services
from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import InvalidRequestError, RecipeError
from foredraft.contracts.recipe import Recipe
from foredraft.workers.preflight import needs_reload

_TURNS: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


def turn_to_change(name: str) -> asyncio.Lock:
    """Two changes at once could leave one of them serving and the other on disk."""
    return _TURNS.setdefault(name, asyncio.Lock())


async def apply_changes(
    request: Request, model_name: str, changes: Json, *, load: bool, save: bool
) -> str:
    """A loaded model takes the changes even without `load`. Returns the recipe's id."""
    services = Services.of(request)
    catalog, pool = services.catalog, services.pool
    name = (await asyncio.to_thread(catalog.preview, model_name, changes)).id
    async with turn_to_change(name):
        recipe = (await asyncio.to_thread(catalog.preview, name, changes)).recipe
        if save and (missing := await asyncio.to_thread(missing_files, catalog, recipe)):
            raise InvalidRequestError(f"{missing[0]} does not exist. Put it back, or name another.")
        saved = await asyncio.to_thread(known, catalog, name)
        before = saved.recipe if saved else None
        status = pool.status(name)
        in_force = status.recipe
        if recipe == in_force:
            await pool.load(recipe)
        elif load or in_force is not None:
            if in_force is None or needs_reload(in_force, recipe):
                await _fetch_and_check(request, recipe, before)
            await pool.replace(recipe)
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
    catalog = Services.of(request).catalog
    draft = running_draft(recipe)
    # A model runs without a draft that cannot be had, but whoever names one must hear of that.
    if draft and not (before and draft == running_draft(before)):
        await download(request, partial(catalog.fetch_checkpoint, draft))
    await download(request, partial(catalog.fetch, recipe))
    if spec := await asyncio.to_thread(catalog.locate, recipe):
        await asyncio.to_thread(refuse_unfit_files, spec)


async def _needs_trial(catalog: Catalog, recipe: Recipe, trusted: Recipe | None) -> bool:
    """A model that is not on disk cannot be tried, and saving its settings downloads nothing."""
    if trusted is not None and not needs_reload(trusted, recipe):
        return False
    return await asyncio.to_thread(catalog.locate_checkpoint, recipe.checkpoints.main) is not None
