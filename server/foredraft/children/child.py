"""The parent's end of a child process: its start, its calls, its output and its exit."""

import contextlib
import logging
import os
import pickle
import re
import selectors
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO, Any, cast

from foredraft.children.protocol import Call, ChildError, LimitError, Limits, Result, frame, receive
from foredraft.contracts.errors import ForedraftError, ModelLoadError
from foredraft.platform import processes
from foredraft.platform.limits import ran_out_of_time

_log = logging.getLogger("foredraft.model")

_ONE_CALL = Limits(seconds=300)
_EXIT_SECONDS = 5
# macOS refuses a limit that the child would set on itself.
_WATCHES_MEMORY, _WATCH_SECONDS = sys.platform == "darwin", 0.05
_OUT_OF_MEMORY = re.compile(
    r"out of memory|bad_alloc|failed to allocate|cannot allocate|MemoryError", re.IGNORECASE
)
# ggml follows its one telling line with a backtrace.
_TELLING = re.compile(r"GGML_ASSERT|GGML_ABORT|\.(c|cpp|cu|h):\d+: |what\(\):|Error\b")
_SIGNAL_CAUSES = {
    "SIGBUS": "which happens when a model file is cut short or removed while in use, or "
    "its disk fails or is full.",
    "SIGILL": "so llama.cpp was built for instructions that this CPU lacks. Reinstall it "
    "on this machine.",
}


class Child:
    """It ends with its parent, even a killed one, and the terminal's Ctrl-C does not reach it.

    `role` tells it from others in a list of processes. Its output explains a crash, and is logged
    once `log_as` is set. A `silent` child's is dropped, for when it could quote a request.
    """

    def __init__(self, role: str, *, silent: bool = False) -> None:
        self.log_as: str | None = None
        self._output: deque[str] = deque(maxlen=40)
        self._relay = None if silent else threading.Thread(target=self._read_output, daemon=True)
        try:
            with contextlib.ExitStack() as undo:
                self.socket, theirs = processes.socket_pair()
                undo.enter_context(self.socket)
                with theirs:
                    output = subprocess.DEVNULL if silent else subprocess.PIPE
                    self._popen = processes.start_with_socket(
                        "foredraft.children", theirs, role, _environment(), output
                    )
                undo.callback(self._popen.kill)
                if self._relay:
                    self._relay.start()
                undo.pop_all()
        except (OSError, RuntimeError) as error:
            raise ChildError(f"cannot start: {error}.") from error
        self.pid = self._popen.pid

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    def call(self, call: Call, on_message: Callable[[Any], None] | None = None) -> Any:
        """Blocks. Raises the function's own `ForedraftError`, or a `ChildError`."""
        self.socket.settimeout(call.limits.seconds)
        # A child that has died is reported by its exit status.
        with contextlib.suppress(ConnectionError, TimeoutError):
            self.socket.sendall(frame(call))
        while not isinstance(message := self._receive(call.limits), Result):
            if on_message is not None:
                on_message(message)
        if message.error is not None:
            raise message.error
        return message.value

    def kill(self) -> None:
        self._popen.kill()

    def reap(self, memory_advice: str = "") -> str:
        """Blocks until it has exited. Completes the sentence "The process ..."."""
        try:
            # A dying process closes its socket a moment before it has an exit status.
            self._popen.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._popen.kill()
        status = self._popen.wait()
        cast(IO[bytes], self._popen.stdin).close()
        if self._relay:
            self._relay.join(2)
        return describe_exit(status, list(self._output), memory_advice)

    def close(self) -> None:
        """Cancels a call that is running, which gets a moment to clean up."""
        cast(IO[bytes], self._popen.stdin).close()
        self.socket.close()
        self.reap()

    def _receive(self, limits: Limits) -> Any:
        try:
            if limits.memory_bytes and _WATCHES_MEMORY:
                self._watch_memory(limits.memory_bytes)
            return pickle.loads(receive(self.socket))
        except TimeoutError:
            self.kill()
            self.reap()
            raise LimitError(f"took over {limits.seconds:g} s") from None
        except ConnectionError:
            ending, status = self.reap(), self._popen.returncode
        if (seconds := limits.processor_seconds) and ran_out_of_time(status):
            raise LimitError(f"took too long (the limit is {seconds:g} s of processor time)")
        raise ChildError(ending, status)

    def _watch_memory(self, limit: int) -> None:
        """Until the child has something to say."""
        most = processes.resident_bytes(self.pid) + limit
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            began, seconds = time.monotonic(), self.socket.gettimeout()
            while not selector.select(_WATCH_SECONDS):
                if seconds and time.monotonic() - began > seconds:
                    raise TimeoutError
                if processes.resident_bytes(self.pid) > most:
                    self.kill()
                    self.reap()
                    raise LimitError(f"needed more than {limit >> 20} MB of memory")

    def _read_output(self) -> None:
        levels = logging.getLevelNamesMapping()
        with cast(IO[bytes], self._popen.stdout) as output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                prefix, _, message = line.partition("\t")
                level, text = (levels[prefix], message) if prefix in levels else (None, line)
                if text and (level is None or level >= logging.ERROR):
                    self._output.append(text[:400])
                if text and self.log_as:
                    _log.log(level or logging.WARNING, "%s: %s", self.log_as, text)


def run_in_child(
    what: str,
    function: Callable[..., Any] | str,
    *arguments: object,
    limits: Limits = _ONE_CALL,
    on_message: Callable[[Any], None] | None = None,
    fails_as: type[ForedraftError] = ModelLoadError,
) -> Any:
    """Blocks for one call in a process of its own. `what` completes "The process that ...".

    With `on_message` the function takes the socket first, and an exception from it cancels.
    """
    call = Call(function, arguments, limits, takes_socket=on_message is not None)
    try:
        with contextlib.closing(Child(what)) as child:
            return child.call(call, on_message)
    except LimitError as error:
        raise fails_as(f"The process that {what} {error}.") from None
    except ChildError as error:
        raise fails_as(f"The process that {what} {error}") from None
    except RuntimeError as error:
        raise fails_as(f"The process that {what} raised {str(error).splitlines()[-1]}") from error


def describe_exit(status: int, output: Sequence[str], memory_advice: str = "") -> str:
    """`status` is a `Popen.returncode`."""
    ending, signal = processes.describe_ending(status), processes.fatal_signal(status)
    if signal == "SIGKILL":
        cause = "which is how the system ends a process when it runs out of memory"
        return f"{ending}, {cause}. {memory_advice}".rstrip()
    if signal in _SIGNAL_CAUSES:
        return f"{ending}, {_SIGNAL_CAUSES[signal]}"
    if any(_OUT_OF_MEMORY.search(line) for line in output):
        return f"ran out of memory and {ending}. {memory_advice}".rstrip()
    telling = [line for line in output if _TELLING.search(line)] or output
    return f"{ending}. It said: {telling[-1]}" if telling else f"{ending}."


def _environment() -> dict[str, str]:
    # The child finds modules where this process does, and never in the working folder.
    search_path = os.pathsep.join(entry for entry in sys.path if entry)
    environment = {**processes.SINGLE_THREADED_BLAS, **os.environ, "PYTHONPATH": search_path}
    for secret in ("FOREDRAFT_API_KEY", "FOREDRAFT_ADMIN_KEY"):
        environment.pop(secret, None)
    # On an abort ggml would attach a debugger for a backtrace, which delays the restart.
    environment.setdefault("GGML_NO_BACKTRACE", "1")
    # Windows would write the child's output in the system's code page.
    environment["PYTHONIOENCODING"] = "utf-8"
    return environment
