"""Puts changed settings into force, so that a change which fails leaves the old ones serving."""

import asyncio
import weakref
from functools import partial

from fastapi import Request

from foredraft.api.management.download import download
from foredraft.api.management.draft_check import check_draft
from foredraft.api.management.naming import Json
from foredraft.api.services import Services
from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import InvalidRequestError, RecipeError
from foredraft.contracts.recipe import Recipe

# Two changes at once could leave one of them serving and the other on disk.
_TURNS: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


async def apply_changes(
    request: Request, model_name: str, changes: Json, *, load: bool, save: bool
) -> str:
    """A loaded model is reloaded even without `load`. Returns the recipe's id."""
    services = Services.of(request)
    catalog, pool = services.catalog, services.pool
    name = (await asyncio.to_thread(catalog.preview, model_name, changes)).id
    async with _TURNS.setdefault(name, asyncio.Lock()):
        recipe = (await asyncio.to_thread(catalog.preview, name, changes)).recipe
        in_force = pool.status(name).recipe
        replacing = recipe != in_force and (load or in_force is not None)
        if replacing:
            await download(request, partial(catalog.fetch, recipe))
        await asyncio.to_thread(_refuse_unfit_draft, catalog, recipe)
        if replacing:
            await pool.replace(recipe)
        elif load:
            await pool.load(recipe)
        if save:
            try:
                await asyncio.to_thread(catalog.save, name, changes)
            except RecipeError:
                if replacing and in_force is not None:
                    await pool.replace(in_force)
                raise
    return name


def _refuse_unfit_draft(catalog: Catalog, recipe: Recipe) -> None:
    spec = catalog.locate(recipe)
    if spec is None or spec.draft_path is None:
        return
    checked = check_draft(spec.main_path, spec.draft_path)
    if checked.verdict == "incompatible":
        raise InvalidRequestError(checked.message, "speculative_config.draft_model")
