"""Reads a request's body within its limits, and then watches for the client to leave."""

import asyncio
import json
import re
from collections.abc import AsyncIterator

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.api.http.call import Call
from foredraft.api.serving import limits
from foredraft.contracts.errors import (
    BodyTooLargeError,
    InvalidRequestError,
    RequestCancelledError,
)

UPLOADS = "/api/blobs/"

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPES = re.compile(
    rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)


class BodyMiddleware:
    def __init__(self, app: ASGIApp, max_bytes: int, client_seconds: float) -> None:
        self._app = app
        self._max_bytes = max_bytes
        self._client_seconds = client_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # An upload's route reads its own body, which is no JSON and has a limit of its own.
        if scope["type"] != "http" or scope["path"].startswith(UPLOADS):
            await self._app(scope, receive, send)
            return
        unread = [clean_json(await self._read(scope, receive))]
        Call.of(scope).body_bytes = len(unread[0])
        # Every body here is JSON, whatever `curl -d` calls it. The Origin check keeps forms out.
        headers = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope["headers"] = [*headers, (b"content-type", b"application/json")]
        watcher = asyncio.create_task(_watch(Call.of(scope), receive))

        async def replay() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            await asyncio.shield(watcher)
            return {"type": "http.disconnect"}

        try:
            await self._app(scope, replay, send)
        finally:
            watcher.cancel()

    async def _read(self, scope: Scope, receive: Receive) -> bytes:
        pieces = body_pieces(scope, receive, self._max_bytes, "--max-body-mb", self._client_seconds)
        body = bytearray()
        async for piece in pieces:
            body += piece
        return bytes(body)


async def body_pieces(
    scope: Scope, receive: Receive, max_bytes: int, flag: str, client_seconds: float
) -> AsyncIterator[bytes]:
    """`flag` is the one that sets `max_bytes`."""
    header = Headers(scope=scope).get("content-length", "")
    declared, size = int(header) if header.isdecimal() else 0, 0
    while declared <= max_bytes:
        try:
            async with asyncio.timeout(client_seconds):
                message = await receive()
        except TimeoutError:
            detail = f"The body stalled for {client_seconds:g} s (--client-timeout)."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise RequestCancelledError("The client left while sending its request.")
        if (size := size + len(piece := message.get("body", b""))) > max_bytes:
            break
        yield piece
        if not message.get("more_body"):
            return
    raise BodyTooLargeError(
        f"The request body is over the size limit of {max_bytes} bytes ({flag})."
    )


async def _watch(call: Call, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    call.client_left = True
    call.cancel()


class _Unparsed(json.JSONDecoder):
    """Has `json.loads` turn bytes into text and stop there: the limits come before parsing."""

    def decode(self, s: str, *_: object) -> str:
        return s


def clean_json(body: bytes) -> bytes:
    """Returns UTF-8 that is safe to parse, to encode again and to walk recursively."""
    try:
        body = str(json.loads(body, cls=_Unparsed)).encode()
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise InvalidRequestError(f"The body is not valid UTF-8, at byte {error.start}.") from None
    # Each level and each value takes a byte, and most bodies are too plain to need measuring.
    is_plain = len(body) <= limits.JSON_VALUES and (
        body.count(b"[") + body.count(b"{") <= limits.JSON_DEPTH
    )
    depth, values = (0, 0) if is_plain else json_extent(body)
    if values > limits.JSON_VALUES:
        raise InvalidRequestError(
            f"The body's JSON holds {values} values; the limit is {limits.JSON_VALUES}."
        )
    if depth > limits.JSON_DEPTH:
        raise InvalidRequestError(
            f"The body's JSON is nested to a depth of {depth}; the limit is {limits.JSON_DEPTH}."
        )
    if _SURROGATE.search(body):
        # JavaScript clients cut text between the halves of a pair. UTF-8 cannot hold one half.
        return _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
    return body


def json_extent(text: bytes) -> tuple[int, int]:
    """The depth, and the count of commas and containers. No depth can exhaust the stack here."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    changes = _DEPTH_CHANGE[marks[~(np.logical_xor.accumulate(quotes) | quotes)]]
    depth = np.cumsum(changes, dtype=np.int32).max(initial=0)
    return int(depth), int(np.count_nonzero(changes >= 0))
