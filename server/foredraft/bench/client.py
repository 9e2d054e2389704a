"""A small client for OpenAI-compatible servers.

It often shares its cores with the server that it times. So while a reply streams it only notes the
bytes and the clock, and it parses them afterwards.
"""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from foredraft.bench.errors import BenchError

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

    def get(self, route: str) -> Any:
        with self._exchange("GET", route, None) as (_, response):
            return json.loads(response.read())

    def first_model(self) -> str:
        try:
            return str(self.get("/models")["data"][0]["id"])
        except (LookupError, TypeError) as error:
            raise BenchError(f"{self.url}/models lists no model.") from error

    def stream_chat(self, body: Mapping[str, Any]) -> Stream:
        reads = []
        with self._exchange("POST", "/chat/completions", json.dumps(body)) as (sent, response):
            while data := response.read1(65536):
                reads.append((time.perf_counter(), data))
        return Stream(sent, tuple(reads))

    @contextmanager
    def _exchange(
        self, method: str, route: str, body: str | None
    ) -> Iterator[tuple[float, HTTPResponse]]:
        parts = urlsplit(self.url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key.strip()}"
        try:
            with closing(kind(parts.netloc, timeout=_SILENCE_SECONDS)) as connection:
                connection.connect()
                sent = time.perf_counter()
                connection.request(method, parts.path + route, body and body.encode(), headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        reason = _reason(response.read(4096))
                        raise BenchError(f"{self.url}{route} answered {response.status}: {reason}")
                    yield sent, response
        except (OSError, HTTPException, ValueError) as error:
            raise BenchError(f"{self.url}{route} failed: {error}") from error


def _reason(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace").strip()[:300]
