"""GET /api/tags, /api/ps and /api/version, and POST /api/show."""

import asyncio
import contextlib
import json
from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, Request

from foredraft.api.http.call import Call
from foredraft.api.ollama.cards import capabilities, card
from foredraft.api.ollama.request import NamedModel, model_id, own_aliases
from foredraft.api.ollama.writer import timestamp
from foredraft.api.services import Services
from foredraft.api.serving.engine_client import EngineClient
from foredraft.api.serving.fields import Json
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import read_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.workers.status import ModelStatus

router = APIRouter(tags=["Ollama"])

# Clients turn features on by Ollama's version. This one had the fields that are served here,
# and /v1/responses, without which `codex --oss` does not start.
_API_VERSION = "0.13.4"
_VERSION = version("foredraft")
_NEVER = "2999-01-01T00:00:00Z"
# Reading a whole header takes a tenth of a second.
_MOST_COUNTED = 32


@router.get("/api/version")
async def api_version() -> Json:
    return {"version": _API_VERSION, "foredraft": _VERSION}


@router.get("/api/tags")
async def list_tags(request: Request) -> Json:
    """Clients offer only what is listed, so a recipe's aliases are listed as models."""
    services = Services.of(request)
    cards = await asyncio.to_thread(_cards, await services.downloaded_models())
    aliases = {
        alias: cards[entry.id] | {"name": alias, "model": alias}
        for entry in await asyncio.to_thread(services.catalog.entries)
        for alias in own_aliases(entry)
        if entry.id in cards and alias not in cards
    }
    return {"models": [*cards.values(), *aliases.values()]}


@router.get("/api/ps")
async def list_running(request: Request) -> Json:
    services = Services.of(request)
    specs = await services.downloaded_models()
    statuses = services.pool.statuses(Call.of(request.scope).caller)
    loaded = {each.name: each for each in statuses if each.info}
    cards = await asyncio.to_thread(_cards, {name: specs[name] for name in specs if name in loaded})
    return {
        "models": [each | _residence(loaded[name], each["size"]) for name, each in cards.items()]
    }


@router.post("/api/show")
async def show(request: Request, body: NamedModel) -> Json:
    client = await EngineClient.open(request, await model_id(request, body.model))
    model, context = client.model, client.context_size
    recipe, vocabulary = model.recipe, model.vocabulary
    listed = await client.run(card, model.spec)
    metadata = await client.run(_metadata, model.spec.main_path)
    traits = await client.run(lambda: client.process.traits) if model.task == "generate" else None
    parameters = [f"num_ctx {context}", *_parameters(recipe)]
    system = [f'SYSTEM """{recipe.system}"""'] if recipe.system else []
    modelfile = [
        f"FROM {model.name}",
        *system,
        *map("PARAMETER {}".format, parameters),
    ]
    return {
        "modelfile": "\n".join(modelfile) + "\n",
        "parameters": "\n".join(parameters),
        "template": recipe.recipe_options.chat_template or vocabulary.chat_template or "",
        "details": listed["details"],
        # Agents size their history by this key, so it is the context that they will get.
        "model_info": metadata | {f"{vocabulary.architecture}.context_length": context},
        "capabilities": capabilities(
            model.spec,
            reasons=bool(traits and traits.reasoning),
            inserts=bool(vocabulary.infill_tokens),
        ),
        "modified_at": listed["modified_at"],
    } | ({"system": recipe.system} if recipe.system else {})


def _residence(status: ModelStatus, weight_bytes: int) -> Json:
    assert status.info is not None
    size, on_gpu = weight_bytes, weight_bytes if status.info.gpu_layers else 0
    if placement := status.info.placement:
        size = sum(device.used_bytes for device in placement.devices)
        on_gpu = sum(device.used_bytes for device in placement.devices if device.kind != "cpu")
    return {
        "expires_at": timestamp(status.expires_at) if status.expires_at else _NEVER,
        "context_length": status.info.context_size,
        "size": size,
        "size_vram": on_gpu,
    }


def _cards(specs: dict[str, ModelSpec]) -> dict[str, Json]:
    cards = {}
    for name, spec in specs.items():
        # A damaged file must not hide the other models. A request for it says what is wrong.
        with contextlib.suppress(ModelLoadError, OSError, ValueError):
            listed = card(spec, counts_weights=len(specs) <= _MOST_COUNTED)
            cards[name] = {"name": name, "model": name, **listed}
    return cards


def _metadata(path: Path) -> Json:
    scalars = {
        key: value
        for key, value in read_header(path).metadata.items()
        if not isinstance(value, list) and not key.startswith("tokenizer.chat_template")
    }
    return scalars | {"general.parameter_count": facts_of(path).parameters}


def _parameters(recipe: Recipe) -> list[str]:
    """As a Modelfile spells them."""
    given = recipe.sampling.model_dump(exclude_defaults=True)
    numbers = {k: v for k, v in given.items() if isinstance(v, int | float)}
    lines = [f"{'num_predict' if k == 'max_tokens' else k} {v}" for k, v in numbers.items()]
    return [
        *lines,
        *(f"stop {json.dumps(each, ensure_ascii=False)}" for each in given.get("stop") or ()),
    ]
