"""Finds the running server that a command talks to."""

import json

import httpx

from foredraft.api.settings import ServerSettings
from foredraft.bench.client import Server
from foredraft.contracts.errors import ForedraftError

# Agents refuse to start without a key, even for a server that wants none.
NO_KEY = "foredraft"


def named_server(url: str | None, api_key: str | None) -> Server:
    """The one at `url`, or else where `foredraft serve` would listen."""
    settings = ServerSettings.read(api_key=api_key)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    usual = f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"
    return Server.at(url or usual, next(iter(settings.api_key or settings.callers), NO_KEY))


def is_running(server: Server) -> bool:
    """Asked without the key, since another program may hold the port."""
    try:
        with httpx.stream("GET", f"{server.root}/live", timeout=10, trust_env=False) as reply:
            return bool(json.loads(next(reply.iter_bytes(1024), b"")) == {"status": "ok"})
    except (httpx.HTTPError, httpx.InvalidURL, ValueError):
        return False


def found_server(url: str | None, api_key: str | None) -> Server | None:
    server = named_server(url, api_key)
    return server if url or is_running(server) else None


def required_server(url: str | None, api_key: str | None) -> Server:
    if server := found_server(url, api_key):
        return server
    place = named_server(url, api_key).root
    raise ForedraftError(f"No server is running at {place}. Start one, or name it with --url.")
