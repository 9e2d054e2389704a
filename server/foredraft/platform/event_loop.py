"""The server's event loop, and the signals that stop it."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator


def run(main: Coroutine[None, None, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(main)
    else:
        import uvloop

        uvloop.run(main)


@contextlib.contextmanager
def on_stop_signals(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back on the running loop at Ctrl-C, SIGTERM, and Windows' Ctrl-Break."""
    loop = asyncio.get_running_loop()
    numbers = [signal.SIGINT, signal.SIGTERM]
    with contextlib.ExitStack() as undo:
        if sys.platform == "win32":
            for number in (*numbers, signal.SIGBREAK):
                before = signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))
                undo.callback(signal.signal, number, before)
        else:
            for number in numbers:
                loop.add_signal_handler(number, callback)
                undo.callback(loop.remove_signal_handler, number)
        yield
