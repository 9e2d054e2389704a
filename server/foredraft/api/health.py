"""Probes and metrics."""

import prometheus_client
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from foredraft.api.services import Services

router = APIRouter(tags=["Operations"])

# The `_created` series double the size of a scrape, and nothing here resets.
prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


@router.head("/live", include_in_schema=False)
@router.get("/live")
async def live() -> dict[str, str]:
    """200 for as long as the server runs."""
    return {"status": "ok"}


@router.head("/health", include_in_schema=False)
@router.get("/health", responses={503: {"description": "Starting, restarting or draining."}})
async def health(request: Request) -> Response:
    """200 when requests should be sent here. It needs no key, so it names no model."""
    services = Services.of(request)
    states = {status.state for status in services.pool.statuses()}
    status: str = services.phase
    if status == "serving":
        status = "restarting" if "restarting" in states and "ready" not in states else "ok"
    return JSONResponse({"status": status}, 200 if status == "ok" else 503)


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus's text format."""
    text = prometheus_client.generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
