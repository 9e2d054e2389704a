"""The program of a model's process: load the engine, then take commands and step it.

It runs as `python -m`, so it never imports the server's `__main__`, FastAPI or the hub client.
"""

import contextlib
import ctypes
import logging
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
import time

from foredraft.contracts.errors import ForedraftError, ModelFailedError, ModelLoadError
from foredraft.contracts.events import Delta, Failed
from foredraft.contracts.model import EngineInfo, ModelEngine
from foredraft.workers.messages import (
    Accepted,
    Cancel,
    Command,
    Fatal,
    FrameReader,
    Ready,
    Report,
    ReportItem,
    Shutdown,
    Start,
    Submit,
    frame,
    pack,
)

_log = logging.getLogger("foredraft.model")

# How stale the gauges may get. These reports also show the server that the steps go on.
_STATUS_SECONDS = 0.5
# Waking the server costs far more than what it then does for a token. Where it has no core of its
# own, steps this close together share a report.
_SHARING_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = FrameReader()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def receive(self, *, wait: bool) -> list[Command]:
        commands: list[Command] = []
        while self._poll.poll(None if wait and not commands else 0):
            data = self._connection.recv(1 << 16)
            if not data:
                raise ConnectionResetError
            commands += self._reader.feed(data)
        return commands

    def send(self, report: Report) -> None:
        self._connection.sendall(frame(report))


class StepLoop:
    """Sends at most one report a step, and none for a step that nobody is waiting on."""

    def __init__(self, engine: ModelEngine, channel: Channel, sharing_seconds: float) -> None:
        self._engine = engine
        self._channel = channel
        self._outbox: list[ReportItem] = []
        # The unfinished choices of each unstreamed request.
        self._unstreamed: dict[str, int] = {}
        self._status_due = 0.0
        self._sharing_seconds = sharing_seconds
        self._reported_at = 0.0
        self._awaited = False

    def run(self) -> None:
        while True:
            commands = self._channel.receive(wait=not self._engine.busy)
            if commands:
                for command in commands:
                    self._obey(command)
                self._report(status=True)
                # The next step admits what was just queued, which the gauges should show.
                self._status_due = 0.0
            if self._engine.busy:
                self._step()

    def _obey(self, command: Command) -> None:
        if isinstance(command, Shutdown):
            os._exit(0)
        elif isinstance(command, Cancel):
            self._engine.cancel(command.request_id)
        elif isinstance(command, Submit):
            request = command.request
            try:
                self._engine.submit(request)
            except ForedraftError as error:
                self._outbox.append(Failed(request.id, error))
                return
            self._outbox.append(Accepted(request.id))
            if not command.streamed:
                self._unstreamed[request.id] = request.choices

    def _step(self) -> None:
        began, ended = time.monotonic(), False
        for event in self._engine.step():
            self._outbox.append(pack(event))
            if isinstance(event, Delta):
                self._awaited = self._awaited or event.request_id not in self._unstreamed
                continue
            ended = True
            left = self._unstreamed.pop(event.request_id, 1) - 1
            if left and not isinstance(event, Failed):
                self._unstreamed[event.request_id] = left
        now = time.monotonic()
        status = ended or now >= self._status_due
        next_step_ends = now + (now - began)
        if status or (
            self._awaited and next_step_ends >= self._reported_at + self._sharing_seconds
        ):
            self._report(status=status)

    def _report(self, *, status: bool) -> None:
        if status:
            self._outbox.insert(0, self._engine.load())
            self._status_due = time.monotonic() + _STATUS_SECONDS
        self._channel.send(self._outbox)
        self._outbox, self._awaited, self._reported_at = [], False, time.monotonic()


def _follow_the_server() -> None:
    """Ends this process with the server, even when the server is killed in mid-step."""

    def exit_when_stdin_closes() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=exit_when_stdin_closes, daemon=True).start()
    if sys.platform == "linux":
        # This also covers a process that is stopped, or stuck with the GIL held.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # When memory runs out, the kernel should take a model and leave the server to say so.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
            score.write("1000")


def _fills_every_core(info: EngineInfo) -> bool:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return info.gpu_layers == 0 and info.threads >= cores


def _explain(error: Exception, kind: type[ForedraftError]) -> ForedraftError:
    if isinstance(error, ForedraftError):
        return error
    _log.error("Unexpected error", exc_info=error)
    if isinstance(error, MemoryError):
        return kind("The model ran out of memory. Lower ctx_size, or use a smaller quantization.")
    return kind(f"The engine raised {type(error).__name__}: {error}")


def _serve(channel: Channel) -> None:
    (start,) = channel.receive(wait=True)
    assert isinstance(start, Start)
    logging.basicConfig(format="%(levelname)s\t%(message)s")
    logging.getLogger("foredraft").setLevel(start.log_level)
    try:
        engine: ModelEngine = pkgutil.resolve_name(start.engine_factory)(start.spec)
    except Exception as error:
        channel.send(Fatal(_explain(error, ModelLoadError)))
        return
    channel.send(Ready(engine.info, engine.load()))
    try:
        StepLoop(engine, channel, _SHARING_SECONDS if _fills_every_core(engine.info) else 0).run()
    except ConnectionError:
        raise
    except Exception as error:
        channel.send(Fatal(_explain(error, ModelFailedError)))


def main() -> None:
    _follow_the_server()
    with contextlib.suppress(ConnectionError):
        _serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
    # Freeing a model piece by piece is slower than leaving it to the system, and can abort.
    os._exit(0)


if __name__ == "__main__":
    main()
