"""Lemonade's GET /v1/health. Its other routes are the management routes, under /api/v1 too."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from foredraft.api import health
from foredraft.api.http.call import Call
from foredraft.api.services import Services
from foredraft.workers.status import ModelStatus

router = APIRouter(tags=["Lemonade"])

_VERSION = version("foredraft")
_TYPES = {"generate": "llm", "embed": "embedding", "rerank": "reranking"}


@router.get("/v1/health", responses={503: {"description": "Starting, restarting or draining."}})
async def health_with_models(request: Request) -> Response:
    """As /health, with the loaded models. A caller without a key gets /health's answer."""
    probe = await health.health(request)
    if probe.status_code != 200:
        return probe
    pool = Services.of(request).pool
    statuses = pool.statuses(Call.of(request.scope).caller)
    loaded = [_described(status) for status in statuses if status.info and status.recipe]
    latest = max(loaded, key=lambda model: model["last_use"] or 0, default={})
    return JSONResponse(
        {
            "status": "ok",
            "version": _VERSION,
            "model_loaded": latest.get("model_name"),
            "all_models_loaded": loaded,
            "max_models": dict.fromkeys(_TYPES.values(), pool.max_loaded_models),
        }
    )


def _described(status: ModelStatus) -> dict[str, Any]:
    assert status.info is not None and status.recipe is not None
    return {
        "model_name": status.name,
        "checkpoint": status.recipe.checkpoints.main,
        "last_use": status.last_used,
        "type": _TYPES[status.task or "generate"],
        "device": "gpu" if status.info.gpu_layers else "cpu",
        "recipe": "llamacpp",
        "recipe_options": {"ctx_size": status.info.context_size},
    }
