"""The program of every child process: it runs its parent's calls, one at a time."""

import contextlib
import os
import pickle
import pkgutil
import signal
import socket
import sys
import threading
import time
import traceback

from foredraft.children.protocol import Call, LimitError, Result, cleanups, frame, receive
from foredraft.contracts.errors import ForedraftError
from foredraft.platform import libraries, limits, memory, processes

_LARGE_CALL_BYTES = 1 << 20
_GRACE_SECONDS = 2.0


class _Calls:
    def __init__(self, parent: socket.socket) -> None:
        self._parent = parent
        self._first = True
        self._memory_bytes: int | None = None

    def answer_next(self) -> None:
        pickled = receive(self._parent)
        self._parent.sendall(frame(self._run(pickled)))
        if len(pickled) > _LARGE_CALL_BYTES:
            del pickled
            libraries.return_freed_memory()

    def _run(self, pickled: bytearray) -> Result:
        try:
            with processes.lasting_imports() if self._first else contextlib.nullcontext():
                self._first = False
                call: Call = pickle.loads(pickled)
                function = call.function
                if isinstance(function, str):
                    function = pkgutil.resolve_name(function)
            if call.limits.memory_bytes and not self._memory_bytes:
                self._memory_bytes = call.limits.memory_bytes
                limits.limit_memory(memory.address_space_used() + self._memory_bytes)
            seconds = call.limits.processor_seconds
            with limits.processor_time_limit(seconds) if seconds else contextlib.nullcontext():
                return Result(function(*[self._parent] * call.takes_socket, *call.arguments))
        except ForedraftError as error:
            return Result(error=error)
        except MemoryError:
            amount = f"more than {self._memory_bytes >> 20} MB of" if self._memory_bytes else "more"
            return Result(error=LimitError(f"needed {amount} memory"))
        except Exception:
            return Result(error=RuntimeError(traceback.format_exc()))


def _end_with_parent() -> None:
    """Stdin closes when the parent lets go or dies. A call that must unwind handles SIGTERM."""
    processes.wait_for_stdin_to_close()
    signal.raise_signal(signal.SIGTERM)
    # Native code does not run Python's signal handlers.
    time.sleep(_GRACE_SECONDS)
    _exit(1)


def _exit(status: int) -> None:
    cleanups.close()
    # Freeing a model piece by piece is slower than leaving it to the system, and can abort.
    os._exit(status)


def main() -> None:
    calls = _Calls(processes.inherited_socket(sys.argv[1]))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(ConnectionError, SystemExit):
        while True:
            calls.answer_next()
    _exit(0)


if __name__ == "__main__":
    main()
