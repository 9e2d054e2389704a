"""Other servers' spellings of a path become the one that the routes know."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

# llama-server answers these without `/v1`. Its `/completions` and `/embeddings` have other shapes.
_WITHOUT_V1 = frozenset({"chat", "responses", "models", "rerank", "reranking"})
_LEMONADE = ("/api/v1/", "/api/v0/")


class PathMiddleware:
    """Outermost, so that the guard, the error shapes and the metrics see one path for a route."""

    def __init__(self, app: ASGIApp, needs_key: bool) -> None:
        self._app = app
        self._needs_key = needs_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["path"] = canonical_path(scope["path"])
            if scope["path"] == "/v1/health" and self._needs_key and not _has_key(scope):
                # llama-server's needs no key, and Lemonade's names the models.
                scope["path"] = "/health"
        await self._app(scope, receive, send)


def canonical_path(path: str) -> str:
    if path.startswith(_LEMONADE):
        return f"/v1/{path.split('/', 3)[3]}"
    return f"/v1{path}" if path[1:].partition("/")[0] in _WITHOUT_V1 else path


def _has_key(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    return "authorization" in headers or "x-api-key" in headers
