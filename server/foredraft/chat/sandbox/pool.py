"""Starts sandbox processes as they are needed, and keeps them."""

import atexit
import contextlib
import copy
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from foredraft import platform
from foredraft.chat.sandbox import StoppedError
from foredraft.contracts.errors import ForedraftError, OverloadedError
from foredraft.workers.launching import child_environment

T = TypeVar("T")

_SETUP_SECONDS = 300
# Starting a process costs far more than most calls, so a call waits this long for a busy one
# before another starts, and those of a burst stay for the next burst.
_PATIENCE_SECONDS = 0.2
_SPARE_SECONDS = 60
# After a start fails, the processes that run serve alone for a while, longer with each failure.
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 30.0


class _Process:
    def __init__(self) -> None:
        self.last_used = 0.0
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "foredraft.chat.sandbox"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A crash report may quote the request.
            stderr=subprocess.DEVNULL,
            env=child_environment(),
            # Ctrl-C is for the server, which may still have requests to prepare.
            **platform.detached(),
        )

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        popen = self._popen
        assert popen.stdin and popen.stdout
        job = pickle.dumps((function, arguments, seconds))
        try:
            pickle.dump(job, popen.stdin)
            popen.stdin.flush()
            result, error = pickle.load(popen.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise _cause(popen.wait(), seconds) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._popen.kill()
        with contextlib.suppress(OSError), self._popen:
            pass


def _cause(returncode: int, seconds: float) -> ForedraftError:
    if platform.ran_out_of_time(returncode):
        return StoppedError(f"it took too long (the limit is {seconds:g} s of processor time)")
    if platform.fatal_signal(returncode) in (None, "SIGKILL", "SIGTERM"):
        ending = platform.describe_ending(returncode)
        return OverloadedError(f"The process that prepares requests {ending}. Try again.")
    return StoppedError("it is nested too deeply, or needs too much memory")


class Sandboxes:
    """Safe to use from several threads. Each process first runs `setup`, with no memory limit."""

    def __init__(self, limit: int, setup: Callable[[], object] = tuple) -> None:
        self._limit = limit
        self._setup = setup
        self._changed = threading.Condition()
        # The latest used comes last.
        self._idle: list[_Process] = []
        self._busy = 0
        self._starting = False
        # Why the latest start that failed did so.
        self._failure: Exception | None = None
        self._backoff, self._next_start = _FIRST_BACKOFF_SECONDS, 0.0

    def run(self, function: Callable[..., T], *arguments: Any, seconds: float) -> T:
        """Raises the function's own `ForedraftError`, or `StoppedError`."""
        process = self._take()
        try:
            result: T = process.call(function, arguments, seconds)
            return result
        finally:
            self._give_back(process)

    def close(self) -> None:
        """Ends the idle processes. The others end with this one, as their input closes."""
        with self._changed:
            idle, self._idle = self._idle, []
        for process in idle:
            process.close()

    def _take(self) -> _Process:
        """The first that is free, whether it has just started or just finished another call."""
        with self._changed:
            earlier_failure, impatient = self._failure, time.monotonic() + _PATIENCE_SECONDS
            while True:
                while self._idle:
                    if (process := self._idle.pop()).alive:
                        self._busy += 1
                        return process
                    process.close()
                if self._failure and self._failure is not earlier_failure and not self._busy:
                    raise copy.copy(self._failure)
                is_wanted = not self._busy or time.monotonic() >= max(impatient, self._next_start)
                if is_wanted and not self._starting and self._busy < self._limit:
                    threading.Thread(target=self._start, daemon=True).start()
                    self._starting = True
                self._changed.wait(_PATIENCE_SECONDS)

    def _start(self) -> None:
        process = None
        failure: Exception | None = None
        try:
            process = _Process()
            process.call(self._setup, (), _SETUP_SECONDS)
        except OSError as error:
            failure = OverloadedError(
                f"The process that prepares requests cannot start: {error.strerror}. Try again."
            )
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

    def _give_back(self, process: _Process) -> None:
        with self._changed:
            self._busy -= 1
            process.last_used = now = time.monotonic()
            spares = [each for each in self._idle if each.last_used < now - _SPARE_SECONDS]
            del self._idle[: len(spares)]
            (self._idle if process.alive else spares).append(process)
            self._changed.notify_all()
        for spare in spares:
            spare.close()


# For templates and grammars. They hold nothing, so one that dies is quickly replaced.
SHARED = Sandboxes(limit=4)
atexit.register(SHARED.close)
