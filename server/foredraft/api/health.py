"""Probes and metrics."""

from importlib.metadata import version
from typing import Any

import prometheus_client
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from foredraft.api.http.call import Call
from foredraft.api.services import Services
from foredraft.workers.status import ModelStatus

router = APIRouter(tags=["Operations"])

_VERSION = version("foredraft")
_TYPES = {"generate": "llm", "embed": "embedding", "rerank": "reranking"}
_NOT_SERVING: dict[int | str, Any] = {503: {"description": "Starting, restarting or draining."}}

# The `_created` series double the size of a scrape, and nothing here resets.
prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


@router.head("/live", include_in_schema=False)
@router.get("/live")
async def live() -> dict[str, str]:
    """200 for as long as the server runs."""
    return {"status": "ok"}


@router.head("/health", include_in_schema=False)
@router.get("/health", responses=_NOT_SERVING)
async def health(request: Request) -> Response:
    """200 when requests should be sent here. It needs no key, so it names no model."""
    services = Services.of(request)
    states = {status.state for status in services.pool.statuses()}
    status: str = services.phase
    if status == "serving":
        status = "restarting" if "restarting" in states and "ready" not in states else "ok"
    return JSONResponse({"status": status}, 200 if status == "ok" else 503)


@router.get("/v1/health", responses=_NOT_SERVING)
async def health_with_models(request: Request) -> Response:
    """Lemonade's, with the loaded models. A caller without a key gets /health's answer."""
    probe = await health(request)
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


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus's text format."""
    text = prometheus_client.generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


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
