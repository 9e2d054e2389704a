"""GET /v1/models."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request

from foredraft.api.services import Services
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe

router = APIRouter(tags=["OpenAI"])

_STARTED = int(time.time())
_CAPABILITIES = {"generate": "completion", "embed": "embedding", "rerank": "reranking"}


@router.get("/v1/models")
async def list_models(request: Request, show_all: bool = False) -> dict[str, Any]:
    """The models that can answer now, or after a load. Those named at startup come first.

    Lemonade's `show_all` adds the recipes whose files are not downloaded.
    """
    services = Services.of(request)
    specs = await services.downloaded_models()
    on_disk = {name: spec.recipe for name, spec in specs.items()}
    loaded = {each.name: each.recipe for each in services.pool.statuses() if each.recipe}
    recipes = services.pool.served | on_disk
    recipes |= {name: each for name, each in loaded.items() if name not in on_disk}
    if show_all:
        for entry in await asyncio.to_thread(services.catalog.entries):
            recipes.setdefault(entry.id, entry.recipe)
    cards = [_card(services, each, name in on_disk) for name, each in recipes.items()]
    models = [_capabilities(name, spec) for name, spec in specs.items()]
    return {"object": "list", "data": cards, "models": models}


@router.get("/v1/models/{model:path}")
async def retrieve_model(request: Request, model: str) -> dict[str, Any]:
    services = Services.of(request)
    recipe = await services.pool.recipe(model)
    spec = await asyncio.to_thread(services.catalog.locate, recipe)
    return _card(services, spec.recipe if spec else recipe, spec is not None)


def _capabilities(name: str, spec: ModelSpec) -> dict[str, Any]:
    """llama-server's clients look here before they offer to attach an image."""
    task = _CAPABILITIES[spec.recipe.recipe_options.task or "generate"]
    able = [task, "multimodal"] if spec.mmproj_path else [task]
    return {"name": name, "model": name, "capabilities": able}


def _card(services: Services, recipe: Recipe, downloaded: bool) -> dict[str, Any]:
    status = services.pool.status(recipe.model_name)
    return {
        "id": recipe.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "foredraft",
        "aliases": recipe.aliases,
        "labels": recipe.labels,
        "task": recipe.recipe_options.task,
        # Lemonade's three.
        "checkpoint": recipe.checkpoints.main,
        "recipe": "llamacpp",
        "downloaded": downloaded,
        "state": status.state,
        # vLLM's name, which agents read to size their history.
        "max_model_len": status.info.context_size
        if status.info
        else recipe.recipe_options.ctx_size,
    }
