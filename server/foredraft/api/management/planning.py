"""POST /v1/plan."""

import asyncio
import weakref
from dataclasses import asdict

from fastapi import APIRouter, Request

from foredraft.api.http.call import Call
from foredraft.api.management.files import require_model
from foredraft.api.management.naming import Json, RecipeChanges, find_wanted
from foredraft.api.services import Services
from foredraft.contracts.errors import (
    InvalidRequestError,
    NotDownloadedError,
    RequestCancelledError,
)
from foredraft.workers.pool import ModelPool
from foredraft.workers.preflight import needs_reload, plan_model

router = APIRouter(tags=["Management"])

# Each plan is a process of its own, and a form asks for one whenever a field changes.
_TURNS: weakref.WeakValueDictionary[ModelPool, asyncio.Lock] = weakref.WeakValueDictionary()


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
    async with _TURNS.setdefault(pool, asyncio.Lock()):
        if Call.of(request.scope).client_left:
            raise RequestCancelledError("The client left before its plan was made.")
        return asdict(await asyncio.to_thread(plan_model, spec, held))
