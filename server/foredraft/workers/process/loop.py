"""What a model's process does: load the engine, then take commands and step it."""

import contextlib
import logging
import os
import pkgutil
import select
import socket
import sys
import threading
import time
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from foredraft.children.protocol import FrameReader, frame
from foredraft.contracts.errors import ForedraftError, ModelFailedError, ModelLoadError
from foredraft.contracts.events import Delta, Event, Failed
from foredraft.contracts.model import EngineInfo, ModelEngine, ModelSpec
from foredraft.contracts.pooling import PoolingRequest
from foredraft.contracts.requests import IdlePrefillRequest
from foredraft.platform import limits, processes
from foredraft.workers.process.messages import (
    Accepted,
    Cancel,
    Command,
    CountImageTokens,
    Fatal,
    ImageTokens,
    LimitCache,
    Ready,
    Report,
    ReportItem,
    Shutdown,
    Submit,
    pack,
)

_log = logging.getLogger("foredraft.model")

# How stale the gauges may get. These reports also show the server that the steps go on.
_STATUS_SECONDS = 0.5
# Waking the server costs far more than what it then does for a token. Where it has no core of its
# own, steps this close together share a report.
_SHARING_SECONDS = 0.02
# The next step waits for a new request's grammar for this share of the last one's time. Otherwise
# the request would sit out one more chunk of another's prompt.
_PREPARING_SHARE = 0.1
# How long a step waits for the GIL while another thread runs Python. It asks many times.
_SWITCH_SECONDS = 1e-4
# A pause this long counts as idle; and the pause between two pieces of idle work.
_IDLE_SECONDS, _IDLE_PAUSE_SECONDS = 1.0, 0.005
# llguidance recurses as deep as a grammar nests.
_STACK_BYTES = 32 << 20


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = FrameReader()
        self._alarm, self._alarm_sender = socket.socketpair()

    def receive(self, *, wait: float | None) -> list[Command]:
        """Waits this many seconds for the first command. None: until there is one."""
        commands: list[Command] = []
        sources = (self._connection, self._alarm)
        while ready := select.select(sources, (), (), 0 if commands else wait)[0]:
            data = ready[0].recv(1 << 16)
            if not data:
                raise ConnectionResetError
            if ready[0] is self._alarm:
                break
            commands += self._reader.feed(data)
        return commands

    def wake(self) -> None:
        """Ends a wait for commands. Any thread may call it."""
        self._alarm_sender.send(b"!")

    def send(self, report: Report) -> None:
        self._connection.sendall(frame(report))


@dataclass
class _Preparing:
    command: Submit | CountImageTokens
    done: Future[Any]
    cancelled: bool = False


class StepLoop:
    """Sends at most one report a step, and none for a step that nobody is waiting on."""

    def __init__(self, engine: ModelEngine, channel: Channel, sharing_seconds: float) -> None:
        self._engine = engine
        self._channel = channel
        self._outputs: list[ReportItem] = []
        # The unfinished choices of each unstreamed request.
        self._unstreamed: dict[str, int] = {}
        self._status_due = 0.0
        self._sharing_seconds = sharing_seconds
        self._reported_at = 0.0
        self._awaited = False
        self._step_seconds = 0.0
        # How long to wait for a command before doing idle work. None: there is none to do.
        self._idle_wait: float | None = _IDLE_SECONDS
        # What had come by the last pass, if that was looked for then.
        self._early_commands: list[Command] | None = None
        self._info = engine.info
        self._preparer = ThreadPoolExecutor(2, "prepare")
        self._preparing: dict[str, _Preparing] = {}
        engine.stream_to(self._during_pass)

    def run(self) -> None:
        while True:
            commands, self._early_commands = self._early_commands, None
            if commands is None or not (commands or self._engine.busy):
                commands = self._channel.receive(wait=0 if self._engine.busy else self._idle_wait)
            for command in commands:
                self._obey(command)
            if commands and self._preparing and self._engine.busy:
                pending = [each.done for each in self._preparing.values()]
                futures.wait(pending, _PREPARING_SHARE * self._step_seconds)
            if (self._preparing and self._submit_prepared()) or commands:
                if not (self._engine.busy and commands and all(map(_is_pooling, commands))):
                    self._report(status=True)
                # The next step admits what was just queued, which the gauges should show.
                self._status_due = 0.0
            if self._engine.busy:
                self._step()
                self._idle_wait = _IDLE_SECONDS
            elif not commands and self._idle_wait is not None:
                self._work_while_idle()

    def _work_while_idle(self) -> None:
        self._idle_wait = _IDLE_PAUSE_SECONDS if self._engine.work_while_idle() else None
        if self._idle_wait is None:
            self._report(status=True)

    def _obey(self, command: Command) -> None:
        if isinstance(command, Shutdown):
            self._engine.close()
            os._exit(0)
        elif isinstance(command, LimitCache):
            self._engine.limit_cache_bytes(command.size)
        elif isinstance(command, Cancel):
            if preparing := self._preparing.get(command.request_id):
                preparing.cancelled = True
            self._engine.cancel(command.request_id)
        elif isinstance(command, CountImageTokens):
            self._await(command.request_id, command, self._preparer.submit(self._count, command))
        elif self._engine.needs_preparing(request := command.request):
            self._await(request.id, command, self._preparer.submit(self._engine.prepare, request))
        else:
            self._submit(command)

    def _await(self, name: str, command: Submit | CountImageTokens, done: Future[Any]) -> None:
        self._preparing[name] = _Preparing(command, done)
        done.add_done_callback(lambda _: self._channel.wake())

    def _count(self, command: CountImageTokens) -> ImageTokens:
        counts = {}
        for image in command.images:
            # The request that follows reports an image that cannot be read.
            with contextlib.suppress(Exception):
                counts[image.param] = self._engine.count_image_tokens(image, command.cache_salt)
        return ImageTokens(command.request_id, counts)

    def _submit_prepared(self) -> bool:
        ready = [name for name, preparing in self._preparing.items() if preparing.done.done()]
        for name in ready:
            preparing = self._preparing.pop(name)
            if isinstance(preparing.command, CountImageTokens):
                self._outputs.append(preparing.done.result())
            else:
                self._submit(preparing.command, preparing.done)
            if preparing.cancelled:
                self._engine.cancel(name)
        return bool(ready)

    def _submit(self, command: Submit, preparation: Future[None] | None = None) -> None:
        request = command.request
        try:
            if preparation:
                preparation.result()
            if isinstance(request, IdlePrefillRequest):
                self._engine.prefill_when_idle(request)
                self._idle_wait = _IDLE_SECONDS
                return
            self._engine.submit(request)
        except ForedraftError as error:
            self._outputs.append(Failed(request.id, error))
            return
        self._outputs.append(Accepted(request.id))
        if not command.streamed:
            self._unstreamed[request.id] = request.choices

    def _step(self) -> None:
        began = time.monotonic()
        events = self._engine.step()
        now = time.monotonic()
        self._step_seconds = now - began
        if self._early_commands is not None and self._step_seconds >= _SHARING_SECONDS:
            # It was a prompt's chunk after all, and what came during it must not wait for the next.
            self._early_commands += self._channel.receive(wait=0)
        # A step with no events must still show that it ended, and what is held back must go out.
        if events or self._awaited or now >= self._status_due:
            self._forward(events)

    def _during_pass(self, events: list[Event]) -> None:
        self._forward(events)
        # Where steps are this short, a command can wait for one more easily than the device can.
        if self._step_seconds < _SHARING_SECONDS and not self._preparing:
            self._early_commands = self._channel.receive(wait=0)

    def _forward(self, events: list[Event]) -> None:
        ended = False
        for event in events:
            self._outputs.append(pack(event))
            if isinstance(event, Delta):
                self._awaited = self._awaited or event.request_id not in self._unstreamed
                continue
            ended = True
            left = self._unstreamed.pop(event.request_id, 1) - 1
            if left and not isinstance(event, Failed):
                self._unstreamed[event.request_id] = left
        now = time.monotonic()
        status = ended or now >= self._status_due
        next_step_ends = now + self._step_seconds
        if status or (
            self._awaited and next_step_ends >= self._reported_at + self._sharing_seconds
        ):
            self._report(status=status)

    def _report(self, *, status: bool) -> None:
        if status:
            self._outputs.insert(0, self._engine.stats())
            self._status_due = time.monotonic() + _STATUS_SECONDS
            if self._engine.info != self._info:
                self._info = self._engine.info
                self._outputs.insert(0, self._info)
        self._channel.send(self._outputs)
        self._outputs, self._awaited, self._reported_at = [], False, time.monotonic()


def _is_pooling(command: Command) -> bool:
    """Nobody waits for its acceptance, and a server woken now would take a core from the pass."""
    return isinstance(command, Submit) and isinstance(command.request, PoolingRequest)


def _fills_every_core(info: EngineInfo) -> bool:
    return info.gpu_layers == 0 and info.threads >= limits.usable_cores()


def _explain(error: Exception, kind: type[ForedraftError]) -> ForedraftError:
    if isinstance(error, ForedraftError):
        return error
    _log.error("Unexpected error", exc_info=error)
    if isinstance(error, MemoryError):
        return kind("The model ran out of memory. Lower ctx_size, or use a smaller quantization.")
    return kind(f"The engine raised {type(error).__name__}: {error}")


def warm_up(engine_factory: str) -> None:
    """What a process can do before it knows its model. `serve` reports a failure."""
    with contextlib.suppress(Exception), processes.lasting_imports():
        pkgutil.resolve_name(engine_factory)


def serve(
    server: socket.socket, spec: ModelSpec, engine_factory: str, log_level: int, hang_seconds: float
) -> None:
    """A process that sends nothing for `hang_seconds` while it has work is taken to hang."""
    processes.die_with_parent()
    processes.name_process("foredraft-model")
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.stack_size(_STACK_BYTES)
    logging.basicConfig(format="%(levelname)s\t%(message)s")
    logging.getLogger("foredraft").setLevel(log_level)
    channel = Channel(server)
    try:
        with processes.lasting_imports():
            factory = pkgutil.resolve_name(engine_factory)
        engine: ModelEngine = factory(spec)
    except Exception as error:
        channel.send(Fatal(_explain(error, ModelLoadError)))
        return
    engine.limit_step_seconds(hang_seconds / 4)
    channel.send(Ready(engine.info, engine.stats()))
    try:
        StepLoop(engine, channel, _SHARING_SECONDS if _fills_every_core(engine.info) else 0).run()
    except ConnectionError:
        pass
    except Exception as error:
        channel.send(Fatal(_explain(error, ModelFailedError)))
    # Returning would free the model piece by piece, which is slow and can abort.
    os._exit(0)
