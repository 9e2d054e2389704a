"""Server-sent events with heartbeats, and JSON of any size, written a piece at a time."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable, Iterator
from itertools import chain, count
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from foredraft.api.http.call import Call
from foredraft.api.http.faults import Fault, openai_error

# Escaping all but ASCII keeps U+2028 and its kin from splitting a line in any client.
compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# After this much of one response, the event loop serves the others.
_PIECE_BYTES = 1 << 16
# A loop that is never idle takes the GIL back before a waiting thread can, such as one that
# tokenizes another request. So it really sleeps after every few pieces.
_PAUSE_EVERY, _PAUSE_SECONDS = 4, 0.001
_HEADERS = [
    (b"cache-control", b"no-cache"),
    # Tells nginx not to buffer the stream.
    (b"x-accel-buffering", b"no"),
]


def event(data: Any, name: str | None = None) -> bytes:
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {compact_json(data)}\n\n".encode()


def json_pieces(value: Any, before: str = "", after: str = "") -> Iterator[bytes]:
    """An iterator inside `value` is an array whose items are made only as they are written.

    Bytes are JSON already.
    """
    texts, size = [before], 0
    for text in _json_texts(value):
        if size >= _PIECE_BYTES:
            yield "".join(texts).encode()
            texts, size = [], 0
        texts.append(text)
        size += len(text)
    yield ("".join(texts) + after).encode()


def _json_texts(value: Any) -> Iterator[str]:
    if isinstance(value, bytes):
        yield value.decode()
        return
    try:
        yield compact_json(value)
        return
    except TypeError:
        if not isinstance(value, dict | list | Iterator):
            raise
    is_object = isinstance(value, dict)
    yield "{" if is_object else "["
    for index, item in enumerate(value):
        yield "," * bool(index) + (f"{compact_json(item)}:" if is_object else "")
        yield from _json_texts(value[item] if isinstance(value, dict) else item)
    yield "}" if is_object else "]"


def json_response(value: Any) -> Response:
    """For `json_pieces`. A large body is never whole in memory, and holds up no other response."""
    pieces = json_pieces(value)
    first = next(pieces)
    if (second := next(pieces, None)) is None:
        return Response(first, media_type="application/json")

    async def body() -> AsyncGenerator[bytes, None]:
        for piece in chain((first, second), pieces):
            yield piece

    return EventStream(body(), heartbeat=bytes, media_type="application/json")


class EventStream(Response):
    """Sends headers at once, and each of `events` as one write. An event ends with a line break,
    and a large one may come in several pieces.

    An exception from `events` ends the stream with `on_error`'s event. When the client leaves, its
    generations are cancelled and `events` is closed.
    """

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        *,
        heartbeat: Callable[[], bytes] = lambda: b": keep-alive\n\n",
        on_error: Callable[[Fault], bytes] = lambda fault: event(openai_error(fault)),
        media_type: str = "text/event-stream; charset=utf-8",
    ) -> None:
        self.status_code = 200
        self.background = None
        self.raw_headers = [(b"content-type", media_type.encode()), *_HEADERS]
        self._events = events
        self._heartbeat = heartbeat
        self._on_error = on_error
        self._quiet = False
        self._in_event = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call.of(scope)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        send = call.send_body
        interval = scope["app"].state.services.settings.heartbeat_interval
        beating = asyncio.create_task(self._beat(send, interval))
        last, unshared, pieces = b"", 0, count(1)
        try:
            async with contextlib.aclosing(self._events) as events:
                async for body in events:
                    if call.client_left:
                        break
                    self._quiet, self._in_event = False, not body.endswith(b"\n")
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    # `send` waits only for a slow client, and `events` only when it has nothing.
                    if (unshared := unshared + len(body)) >= _PIECE_BYTES:
                        unshared = 0
                        await asyncio.sleep(_PAUSE_SECONDS * (next(pieces) % _PAUSE_EVERY == 0))
        except Exception as error:
            last = self._on_error(call.failed(error))
        finally:
            beating.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _beat(self, send: Send, interval: float) -> None:
        # Looking twice an interval costs a token nothing, where a timeout on each wait would.
        while True:
            await asyncio.sleep(interval / 2)
            if self._quiet and not self._in_event:
                body = self._heartbeat()
                await send({"type": "http.response.body", "body": body, "more_body": True})
            self._quiet = True
