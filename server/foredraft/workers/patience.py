"""Time limits that count only the time in which the server itself could run."""

import asyncio
from collections.abc import Callable


async def wait_patiently(
    event: asyncio.Event, seconds: float, progress: Callable[[], object] = lambda: None
) -> bool:
    """False once `seconds` have passed without the event, and without a change of `progress()`.

    It counts ticks, and does not read the clock. So when the server is stopped with Ctrl-Z, or its
    container is paused, the whole pause is one tick.
    """
    tick = min(seconds / 8, 1.0)
    waited, mark = 0.0, progress()
    while waited < seconds and not event.is_set():
        try:
            await asyncio.wait_for(event.wait(), tick)
        except TimeoutError:
            before, mark = mark, progress()
            waited = waited + tick if mark == before else 0.0
    return event.is_set()
