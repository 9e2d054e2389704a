"""GET /v1/models."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request

from foredraft.api.services import Services
from foredraft.contracts.recipe import Recipe

router = APIRouter(tags=["OpenAI"])

_STARTED = int(time.time())


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    """The models that can answer now, or after a load. Those named at startup come first."""
    services = Services.of(request)
    catalog = services.catalog

    def downloaded() -> dict[str, Recipe]:
        entries = catalog.entries()
        return {each.id: each.recipe for each in entries if catalog.is_downloaded(each.recipe)}

    on_disk = await asyncio.to_thread(downloaded)
    loaded = {each.name: each.recipe for each in services.pool.statuses() if each.recipe}
    recipes = services.pool.served | on_disk | loaded
    return {"object": "list", "data": [_card(services, each) for each in recipes.values()]}


@router.get("/v1/models/{model:path}")
async def retrieve_model(request: Request, model: str) -> dict[str, Any]:
    services = Services.of(request)
    return _card(services, await services.pool.recipe(model))


def _card(services: Services, recipe: Recipe) -> dict[str, Any]:
    status = services.pool.status(recipe.model_name)
    return {
        "id": recipe.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "foredraft",
        "labels": recipe.labels,
        "state": status.state,
        # vLLM's name, which agents read to size their history.
        "max_model_len": status.info.context_size
        if status.info
        else recipe.recipe_options.ctx_size,
    }
