"""Runs a blocking fetch beside the event loop, and stops it when nobody waits for it."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable

from fastapi import Request

from foredraft.api.http.call import Call
from foredraft.api.services import Services
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.contracts.errors import OverloadedError, RequestCancelledError

Fetch = Callable[[OnProgress], object]

_LOOK_SECONDS = 0.25


async def progress_of(request: Request, fetch: Fetch) -> AsyncGenerator[Progress, None]:
    """Yields the fetch's reports, and raises what it raises."""
    loop = asyncio.get_running_loop()
    # None ends a fetch that succeeded.
    reports: asyncio.Queue[Progress | Exception | None] = asyncio.Queue()
    abandoned = threading.Event()

    def report(item: Progress | Exception | None) -> None:
        if abandoned.is_set():
            raise RequestCancelledError("The download was cancelled.")
        loop.call_soon_threadsafe(reports.put_nowait, item)

    def run() -> None:
        with contextlib.suppress(RequestCancelledError):
            try:
                fetch(report)
            except Exception as error:
                report(error)
            else:
                report(None)

    # In the loop's own pool, long downloads would starve short jobs and hold up the exit.
    threading.Thread(target=run, name="download", daemon=True).start()
    try:
        while (item := await _next(request, reports)) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        abandoned.set()


async def download(request: Request, fetch: Fetch) -> None:
    async for _ in progress_of(request, fetch):
        pass


async def _next(
    request: Request, reports: asyncio.Queue[Progress | Exception | None]
) -> Progress | Exception | None:
    while True:
        if Call.of(request.scope).client_left:
            raise RequestCancelledError("The client left during the download.")
        if Services.of(request).phase == "draining":
            raise OverloadedError("The server is shutting down.")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                return await reports.get()
