"""A small client for OpenAI-compatible servers.

It often shares its cores with the server that it times. So while a reply streams it only notes the
bytes and the clock, and it parses them afterwards.
"""

import json
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx

from foredraft.contracts.errors import BenchError

_SILENCE_SECONDS = 600


@dataclass(frozen=True)
class Stream:
    """A reply as it arrived. Times are from `time.perf_counter`."""

    sent: float
    reads: tuple[tuple[float, bytes], ...]


@dataclass(frozen=True)
class Server:
    # Up to and including `/v1`.
    url: str
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def at(cls, url: str, api_key: str | None = None) -> "Server":
        """Takes a server's root, its API's base or its chat route."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise BenchError(f"{url!r} is not an http or https URL.")
        if parts.username:
            raise BenchError("A URL cannot hold a user or a password. Use --api-key.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return cls(f"{parts.scheme}://{parts.netloc}{path}", api_key)

    @property
    def root(self) -> str:
        return self.url.removesuffix("/v1")

    def get(self, route: str) -> Any:
        with self._exchange(route) as response:
            return json.loads(response.read())

    def post(self, route: str, body: Mapping[str, Any]) -> Any:
        with self._exchange(route, body) as response:
            return json.loads(response.read())

    def first_model(self) -> str:
        try:
            return str(self.get("/models")["data"][0]["id"])
        except (LookupError, TypeError) as error:
            raise BenchError(f"{self.url}/models lists no model.") from error

    def stream_chat(self, body: Mapping[str, Any]) -> Stream:
        moments = {}

        def trace(event: str, _: object) -> None:
            moments[event] = time.perf_counter()

        with self._exchange("/chat/completions", body, trace=trace) as response:
            reads = tuple((time.perf_counter(), data) for data in response.iter_bytes())
        # Connecting is not the server's time.
        return Stream(moments["http11.send_request_headers.started"], reads)

    def events(self, route: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """Each event's data, as it arrives. Closing the iterator cancels the request."""
        with self._exchange(route, {**body, "stream": True}) as response:
            for _, data in event_data((0.0, read) for read in response.iter_bytes()):
                event = json.loads(data)
                if fault := event.get("error"):
                    raise BenchError(fault["message"] if isinstance(fault, dict) else fault)
                yield event

    @contextmanager
    def _exchange(
        self, route: str, body: Mapping[str, Any] | None = None, **extensions: Any
    ) -> Iterator[httpx.Response]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key.strip()}"
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with _http().stream(
                method, self.url + route, content=content, headers=headers, extensions=extensions
            ) as response:
                if response.status_code != 200:
                    reason = _reason(next(response.iter_bytes(4096), b""))
                    raise BenchError(f"{self.url}{route} answered {response.status_code}: {reason}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise BenchError(f"{self.url}{route} failed: {error}") from error


def event_data(reads: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    """Each server-sent event's data, with the time of the read that ended it.

    httpx's lines would also end at U+2028, which JSON leaves unescaped.
    """
    pending = b""
    for moment, read in reads:
        *lines, pending = (pending + read).split(b"\n")
        for line in lines:
            name, _, data = line.partition(b":")
            if name == b"data" and data.strip() not in (b"", b"[DONE]"):
                yield moment, data


@cache
def _http() -> httpx.Client:
    """It uses no proxy, and keeps no connection, which a server might close as it is reused."""
    return httpx.Client(
        timeout=_SILENCE_SECONDS,
        trust_env=False,
        verify=ssl.create_default_context(),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    )


def _reason(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace").strip()[:300]
