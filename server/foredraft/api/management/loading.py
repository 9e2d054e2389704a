"""POST /v1/load and /v1/unload."""

import asyncio
from functools import partial

from fastapi import APIRouter, Request
from pydantic import ConfigDict, Field

from foredraft.api.http.call import Call
from foredraft.api.management.applying import apply_changes
from foredraft.api.management.download import download
from foredraft.api.management.naming import Json, ModelName, find_wanted, success
from foredraft.api.management.stats import model_stats
from foredraft.api.services import Services
from foredraft.api.serving.fields import Body
from foredraft.catalog.recipe_reader import OPTION_KEYS

router = APIRouter(tags=["Management"])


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
            await download(request, partial(catalog.fetch, wanted.recipe))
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
    were_loaded = await asyncio.gather(*map(pool.unload, names))
    unloaded = [name for name, was in zip(names, were_loaded, strict=True) if was]
    message = f"Unloaded: {', '.join(unloaded)}" if unloaded else "Nothing to unload"
    return success(message, unloaded=unloaded)
