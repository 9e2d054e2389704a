"""Puts the routes and the middleware together."""

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from foredraft.api import health, render, webui
from foredraft.api.http.body import BodyMiddleware
from foredraft.api.http.call import Call, CallMiddleware
from foredraft.api.http.faults import ERROR_RESPONSES, fault_response
from foredraft.api.http.guard import GuardMiddleware, allowed_origins
from foredraft.api.http.paths import PathMiddleware
from foredraft.api.llama_server import completion, props, tokens
from foredraft.api.management import checkpoints, hub, pull, recipes, stats
from foredraft.api.management import models as managed_models
from foredraft.api.messages import routes as messages
from foredraft.api.metrics import Metrics
from foredraft.api.ollama import inference as ollama_inference
from foredraft.api.ollama import management as ollama_management
from foredraft.api.ollama import models as ollama_models
from foredraft.api.openai import chat, completions, models
from foredraft.api.pooling import embeddings, rerank
from foredraft.api.responses import routes as responses
from foredraft.api.services import Services
from foredraft.api.settings import ServerSettings
from foredraft.workers.pool import ModelPool

# They are tried in turn, and an embedding is short enough for that to show.
_ROUTERS: tuple[APIRouter, ...] = (
    embeddings.router,
    chat.router,
    completions.router,
    models.router,
    responses.router,
    messages.router,
    rerank.router,
    completion.router,
    tokens.router,
    props.router,
    ollama_inference.router,
    ollama_models.router,
    ollama_management.router,
    render.router,
    managed_models.router,
    pull.router,
    recipes.router,
    checkpoints.router,
    hub.router,
    stats.router,
    health.router,
    webui.router,
)


def create_app(services: Services) -> FastAPI:
    metrics = Metrics(services.pool, services.settings)
    app = FastAPI(
        title="Foredraft",
        summary="An OpenAI-compatible server for GGUF models, with speculation on by default.",
        version="1",
        redoc_url=None,
        redirect_slashes=False,
        middleware=_middleware(services.settings, services.pool, metrics),
        # FastAPI would answer these two in its own shape. Other errors reach CallMiddleware.
        exception_handlers={HTTPException: _answer, RequestValidationError: _answer},
    )
    app.state.services = services
    app.state.metrics = metrics
    for router in _ROUTERS:
        app.include_router(router, responses=ERROR_RESPONSES)
    return app


def _middleware(settings: ServerSettings, pool: ModelPool, metrics: Metrics) -> list[Middleware]:
    """Outermost first. All are plain ASGI, so a streamed chunk crosses no task or queue."""
    stack = [
        Middleware(PathMiddleware, bool(settings.callers)),
        Middleware(CallMiddleware, pool, metrics),
        Middleware(GuardMiddleware, settings),
        Middleware(BodyMiddleware, int(settings.max_body_mb * 2**20), settings.client_timeout),
    ]
    if not settings.allowed_origins:
        return stack
    cors = Middleware(
        CORSMiddleware,
        allow_origins=allowed_origins(settings),
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "retry-after"],
    )
    return [cors, *stack]


async def _answer(request: Request, error: Exception) -> Response:
    return fault_response(Call.of(request.scope).failed(error), request.scope["path"])
