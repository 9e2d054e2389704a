"""GET /api/tags, /api/ps and /api/version, and POST /api/show."""

import asyncio
import contextlib
import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, Request
from gguf import LlamaFileType
from pydantic import AliasChoices, Field

from foredraft.api.http.call import Call
from foredraft.api.ollama.request import model_id
from foredraft.api.ollama.writer import timestamp
from foredraft.api.services import Services
from foredraft.api.serving.engine_client import EngineClient
from foredraft.api.serving.fields import Body, Json
from foredraft.api.serving.model_facts import downloaded_models
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import ModelSpec
from foredraft.workers.status import ModelStatus

router = APIRouter(tags=["Ollama"])

# Clients turn features on by Ollama's version. This one had the fields that are served here,
# and /v1/responses, without which `codex --oss` does not start.
_API_VERSION = "0.13.4"
_VERSION = version("foredraft")
_NEVER = "2999-01-01T00:00:00Z"
_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}


class ShowRequest(Body):
    model: str = Field("default", max_length=512, validation_alias=AliasChoices("model", "name"))


@dataclass(frozen=True)
class _File:
    card: Json
    metadata: Json


@router.get("/api/version")
async def api_version() -> Json:
    return {"version": _API_VERSION, "foredraft": _VERSION}


@router.get("/api/tags")
async def list_tags(request: Request) -> Json:
    specs = await downloaded_models(Services.of(request))
    return {"models": list((await asyncio.to_thread(_cards, specs)).values())}


@router.get("/api/ps")
async def list_running(request: Request) -> Json:
    services = Services.of(request)
    specs = await downloaded_models(services)
    statuses = services.pool.statuses(Call.of(request.scope).caller)
    loaded = {each.name: each for each in statuses if each.info}
    cards = await asyncio.to_thread(_cards, {name: specs[name] for name in specs if name in loaded})
    return {
        "models": [card | _residence(loaded[name], card["size"]) for name, card in cards.items()]
    }


@router.post("/api/show")
async def show(request: Request, body: ShowRequest) -> Json:
    client = await EngineClient.open(request, await model_id(request, body.model))
    model, context = client.model, client.context_size
    recipe, vocabulary = model.recipe, model.vocabulary
    file = await client.run(_describe, model.spec.main_path)
    capabilities = await client.run(_capabilities, client)
    changed = recipe.sampling.model_dump(exclude_defaults=True).items()
    parameters = {"num_ctx": context} | {k: v for k, v in changed if isinstance(v, int | float)}
    return {
        "modelfile": f"FROM {recipe.checkpoints.main}\n",
        "parameters": "\n".join(f"{name} {value}" for name, value in parameters.items()),
        "template": recipe.recipe_options.chat_template or vocabulary.chat_template or "",
        "details": file.card["details"],
        # Agents size their history by this key, so it is the context that they will get.
        "model_info": file.metadata | {f"{vocabulary.architecture}.context_length": context},
        "capabilities": capabilities,
        "modified_at": file.card["modified_at"],
    }


def _capabilities(client: EngineClient) -> list[str]:
    model = client.model
    if model.task != "generate":
        return ["embedding" if model.task == "embed" else "reranking"]
    optional = {
        "vision": model.spec.mmproj_path,
        "insert": model.vocabulary.infill_tokens,
        "thinking": client.process.traits.reasoning,
    }
    return ["completion", "tools", *(name for name, has in optional.items() if has)]


def _residence(status: ModelStatus, weight_bytes: int) -> Json:
    assert status.info is not None and status.recipe is not None
    idle = status.recipe.recipe_options.idle_unload_seconds
    size, on_gpu = weight_bytes, weight_bytes if status.info.gpu_layers else 0
    if placement := status.info.placement:
        size = sum(device.used_bytes for device in placement.devices)
        on_gpu = sum(device.used_bytes for device in placement.devices if device.kind != "cpu")
    return {
        "expires_at": timestamp(status.last_used + idle) if idle and status.last_used else _NEVER,
        "context_length": status.info.context_size,
        "size": size,
        "size_vram": on_gpu,
    }


def _cards(specs: dict[str, ModelSpec]) -> dict[str, Json]:
    cards = {}
    for name, spec in specs.items():
        # A damaged file must not hide the other models. A request for it says what is wrong.
        with contextlib.suppress(ModelLoadError, OSError):
            cards[name] = {"name": name, "model": name, **_describe(spec.main_path).card}
    return cards


def _describe(path: Path) -> _File:
    status = path.stat()
    return _read(path, status.st_size, status.st_mtime)


@lru_cache(256)
def _read(path: Path, size: int, modified: float) -> _File:
    header = read_model_header(path)
    count = sum(math.prod(tensor.shape) for tensor in header.tensors.values())
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": header.architecture,
        "families": [header.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": _FILE_TYPES.get(header.metadata.get("general.file_type", -1), ""),
    }
    card = {
        "modified_at": timestamp(modified),
        "size": sum(tensor.size for tensor in header.tensors.values()),
        # It changes with the file, at no cost of reading gigabytes.
        "digest": hashlib.sha256(repr((str(path), size, modified)).encode()).hexdigest(),
        "details": details,
    }
    scalars = {
        key: value
        for key, value in header.metadata.items()
        if not isinstance(value, list) and not key.startswith("tokenizer.chat_template")
    }
    return _File(card, scalars | {"general.parameter_count": count})
