"""Who may call: the Host, the Origin and the API key. A route is an admin's unless listed here."""

import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.routing import Match, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.api.http.call import Call
from foredraft.api.http.keys import digest
from foredraft.api.settings import ServerSettings
from foredraft.contracts.errors import AuthenticationError, ForbiddenError
from foredraft.workers.stats import OPERATOR, Caller

# Probes come from balancers that know no key and name the machine in their own way.
_PROBES = frozenset({"/health", "/live"})
# The UI's files hold no data, and a browser must have them before it can ask for the key.
_UI_PAGES = frozenset({"/", "/favicon.ico"})
_UI_FILES = "/ui/"
# What every key may call. None of these manages a model, or shows what another key did.
_FOR_ANY_KEY = {
    "POST": (
        "/v1/embeddings", "/v1/chat/completions", "/v1/completions", "/v1/responses",
        "/v1/messages", "/v1/rerank", "/v1/reranking", "/embedding", "/embeddings",
        "/completion", "/completions", "/infill", "/tokenize", "/detokenize", "/apply-template",
        "/v1/chat/completions/input_tokens", "/v1/responses/input_tokens",
        "/v1/messages/count_tokens", "/v1/chat/completions/render", "/v1/completions/render",
        "/v1/responses/render", "/api/chat", "/api/generate", "/api/embed", "/api/embeddings",
        "/api/show", "/api/pull",
        "/v1/ui/highlight", "/v1/ui/mathml",
    ),
    "GET": (
        "/v1/stats", "/v1/models", "/v1/models/{name:path}", "/v1/recipes",
        "/v1/recipes/{name:path}", "/v1/responses/{id}", "/v1/health", "/props", "/api/tags",
        "/api/ps", "/api/version", "/docs", "/openapi.json",
    ),
    "DELETE": ("/v1/responses/{id}",),
}  # fmt: skip
_PATTERNS = {
    method: [compile_path(path)[0] for path in paths] for method, paths in _FOR_ANY_KEY.items()
}

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::\d*)?")


class GuardMiddleware:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        # The time that a look-up of a digest takes tells nothing of any key.
        self._callers = {digest(key.encode()): each for key, each in settings.callers.items()}
        self._open = _UI_PAGES | ({"/metrics"} if settings.open_metrics else set())
        self._origins = allowed_origins(settings)
        self._on_loopback = settings.on_loopback
        named = ["localhost", settings.host, *settings.allowed_hosts]
        if not settings.on_loopback:
            named.append(socket.gethostname())
        self._hosts = {_host_name(name) or name.lower() for name in named}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self._check(scope)
        await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        path: str = scope["path"]
        reading = scope["method"] in ("GET", "HEAD")
        if reading and path in _PROBES:
            return
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._allows_host(_host_name(host)):
            raise ForbiddenError(
                f"The Host '{host[:100]}' is not allowed. Add it with --allowed-hosts."
            )
        origin = headers.get("origin")
        if origin is not None and not self._allows_origin(origin.lower(), host.lower()):
            raise ForbiddenError(
                f"The Origin '{origin[:100]}' is not allowed. Add it with --allowed-origins."
            )
        if not (reading and (path in self._open or path.startswith(_UI_FILES))):
            call = Call.of(scope)
            call.cache_salt, call.caller = self._authenticate(headers)
            if not call.caller.is_admin and _is_for_admins(scope):
                raise call.refusal(f"call {scope['method']} {path[:100]}")

    def _allows_host(self, name: str | None) -> bool:
        if name is None:
            return False
        if name in self._hosts or "*" in self._hosts:
            return True
        try:
            # DNS rebinding needs a name, so an address is safe wherever it can reach the server.
            return ipaddress.ip_address(name).is_loopback or not self._on_loopback
        except ValueError:
            return any(host.startswith("*.") and name.endswith(host[1:]) for host in self._hosts)

    def _allows_origin(self, origin: str, host: str) -> bool:
        own = origin in (f"http://{host}", f"https://{host}")
        return own or origin in self._origins or "*" in self._origins

    def _authenticate(self, headers: Headers) -> tuple[str, Caller]:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [digest(key.strip().encode("latin-1")) for key in given if key.strip()]
        if not self._callers:
            return digests[0] if digests else "", OPERATOR
        for each in digests:
            if each in self._callers:
                return each, self._callers[each]
        problem = "The API key is wrong" if digests else "This server needs an API key"
        raise AuthenticationError(
            f"{problem}. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )


def allowed_origins(settings: ServerSettings) -> list[str]:
    """As a browser spells them."""
    return [origin.lower().rstrip("/") for origin in settings.allowed_origins]


def _is_for_admins(scope: Scope) -> bool:
    if any(pattern.match(scope["path"]) for pattern in _PATTERNS.get(scope["method"], ())):
        return False
    # Clients probe for features, and tell that one is absent by its 404 or 405.
    return any(route.matches(dict(scope))[0] is Match.FULL for route in scope["app"].routes)


def _host_name(header: str) -> str | None:
    match = _HOST_HEADER.fullmatch(header.lower())
    return match[1] or match[2] if match else None
