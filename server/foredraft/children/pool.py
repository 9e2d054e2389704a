"""Child processes for all that runs a template or native code on a client's input."""

import atexit
import copy
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from foredraft.children.child import Child
from foredraft.children.protocol import Call, ChildError, LimitError, Limits
from foredraft.contracts.errors import ForedraftError, OverloadedError
from foredraft.platform import processes

T = TypeVar("T")

_SETUP_SECONDS = 300
_MEMORY_BYTES = 1 << 30
# Starting a process costs far more than most calls, so a call waits this long for a busy one
# before another starts, and those of a burst stay for the next burst.
_WAIT_SECONDS = 0.2
_SPARE_SECONDS = 60
# After a start fails, the processes that run serve alone for a while, longer with each failure.
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 30.0


class StoppedError(ForedraftError):
    """A call passed a limit, or crashed. The message is a clause, such as "it took too long"."""


def _blame(error: ChildError) -> ForedraftError:
    """The input is at fault, unless the process could not start or was ended from outside."""
    if isinstance(error, LimitError):
        return StoppedError(f"it {error}")
    if processes.fatal_signal(error.returncode or 0) in (None, "SIGKILL", "SIGTERM"):
        return OverloadedError(f"The process that prepares requests {error} Try again.")
    return StoppedError("it is nested too deeply, or needs too much memory")


class SandboxPool:
    """Safe to use from several threads. Each process first runs `setup`."""

    def __init__(self, limit: int, setup: Callable[[], object] = tuple) -> None:
        self._limit = limit
        self._setup = setup
        self._changed = threading.Condition()
        # Each with the time of its last use. The latest comes last.
        self._idle: dict[Child, float] = {}
        self._busy = 0
        self._starting = False
        # Why the latest start that failed did so.
        self._failure: Exception | None = None
        self._backoff, self._next_start = _FIRST_BACKOFF_SECONDS, 0.0

    def run(self, function: Callable[..., T], *arguments: Any, seconds: float) -> T:
        """Raises the function's own `ForedraftError`, or `StoppedError`."""
        call = Call(function, arguments, Limits(None, seconds, _MEMORY_BYTES))
        process = self._take()
        try:
            result: T = process.call(call)
            return result
        except ChildError as error:
            raise _blame(error) from None
        finally:
            self._give_back(process)

    def close(self) -> None:
        """Ends the idle processes. The others end with this one, as their input closes."""
        with self._changed:
            idle, self._idle = self._idle, {}
        for process in idle:
            process.close()

    def _take(self) -> Child:
        """The first that is free, whether it has just started or just finished another call."""
        with self._changed:
            earlier_failure, waited = self._failure, time.monotonic() + _WAIT_SECONDS
            while True:
                while self._idle:
                    if (process := self._idle.popitem()[0]).alive:
                        self._busy += 1
                        return process
                    process.close()
                if self._failure and self._failure is not earlier_failure and not self._busy:
                    raise copy.copy(self._failure)
                is_wanted = not self._busy or time.monotonic() >= max(waited, self._next_start)
                if is_wanted and not self._starting and self._busy < self._limit:
                    threading.Thread(target=self._start, daemon=True).start()
                    self._starting = True
                self._changed.wait(_WAIT_SECONDS)

    def _start(self) -> None:
        process = None
        failure: Exception | None = None
        try:
            process = Child("sandbox", silent=True)
            # It has no limit on memory, since a GPU's driver maps more than any would allow.
            process.call(Call(self._setup, (), Limits(processor_seconds=_SETUP_SECONDS)))
        except ChildError as error:
            failure = _blame(error)
        except Exception as error:
            failure = error
        with self._changed:
            self._starting = False
            if process and not failure:
                self._busy += 1
                self._backoff = _FIRST_BACKOFF_SECONDS
                self._give_back(process)
                return
            self._failure = failure
            self._next_start = time.monotonic() + self._backoff
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)
            self._changed.notify_all()
        if process:
            process.close()

    def _give_back(self, process: Child) -> None:
        with self._changed:
            self._busy -= 1
            now = time.monotonic()
            spares = [each for each, used in self._idle.items() if used < now - _SPARE_SECONDS]
            for spare in spares:
                del self._idle[spare]
            if process.alive:
                self._idle[process] = now
            else:
                spares.append(process)
            self._changed.notify_all()
        for spare in spares:
            spare.close()


# For templates and grammars. They hold nothing, so one that dies is quickly replaced.
SHARED = SandboxPool(limit=4)
atexit.register(SHARED.close)
