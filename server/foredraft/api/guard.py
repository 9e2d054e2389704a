"""Who may call: the Host, the Origin and the API key. A path is closed unless listed here."""

import hashlib
import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.api.call import Call
from foredraft.api.settings import ServerSettings
from foredraft.contracts.errors import AuthenticationError, ForbiddenError

# Probes come from balancers that know no key and name the machine in their own way.
_PROBES = frozenset({"/health", "/live"})
# The UI's files hold no data, and a browser must have them before it can ask for the key.
_UI_PAGES = frozenset({"/", "/favicon.ico"})
_UI_FILES = "/ui/"

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::\d*)?")


class GuardMiddleware:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._keys = [_digest(key.encode()) for key in settings.api_key]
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
            Call.of(scope).cache_scope = self._authenticate(headers)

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

    def _authenticate(self, headers: Headers) -> str:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.strip().encode("latin-1")) for key in given if key.strip()]
        if not self._keys:
            return digests[0] if digests else ""
        for digest in digests:
            if any(hmac.compare_digest(digest, key) for key in self._keys):
                return digest
        problem = "The API key is wrong" if digests else "This server needs an API key"
        raise AuthenticationError(
            f"{problem}. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )


def allowed_origins(settings: ServerSettings) -> list[str]:
    """As a browser spells them."""
    return [origin.lower().rstrip("/") for origin in settings.allowed_origins]


def _host_name(header: str) -> str | None:
    match = _HOST_HEADER.fullmatch(header.lower())
    return match[1] or match[2] if match else None


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
