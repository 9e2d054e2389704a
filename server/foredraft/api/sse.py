"""Server-sent events, with heartbeats while there is nothing to say."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from foredraft.api.call import Call
from foredraft.api.faults import Fault, openai_error

# Escaping all but ASCII keeps U+2028 and its kin from splitting a line in any client.
compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_HEADERS = [
    (b"cache-control", b"no-cache"),
    # Tells nginx not to buffer the stream.
    (b"x-accel-buffering", b"no"),
]


def event(data: Any, name: str | None = None) -> bytes:
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {compact_json(data)}\n\n".encode()


class EventStream(Response):
    """Sends headers at once, and each of `events` as one write.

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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call.of(scope)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        send = call.send_body
        interval = scope["app"].state.services.settings.heartbeat_interval
        beating = asyncio.create_task(self._beat(send, interval))
        last = b""
        try:
            async with contextlib.aclosing(self._events) as events:
                async for body in events:
                    if call.client_left:
                        break
                    self._quiet = False
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except Exception as error:
            last = self._on_error(call.failed(error))
        finally:
            beating.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _beat(self, send: Send, interval: float) -> None:
        # Looking twice an interval costs a token nothing, where a timeout on each wait would.
        while True:
            await asyncio.sleep(interval / 2)
            if self._quiet:
                body = self._heartbeat()
                await send({"type": "http.response.body", "body": body, "more_body": True})
            self._quiet = True
