"""The server's end of one model process, from its start to its exit."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO, cast

from foredraft.contracts.errors import ForedraftError, ModelFailedError, ModelLoadError
from foredraft.contracts.model import EngineInfo, EngineLoad, ModelSpec
from foredraft.workers.activity import ModelTotals
from foredraft.workers.exit_causes import describe_exit
from foredraft.workers.generation import Generation
from foredraft.workers.messages import (
    Accepted,
    Cancel,
    Command,
    Fatal,
    FrameReader,
    Ready,
    ReportItem,
    Start,
    Submit,
    frame,
    unpack,
)
from foredraft.workers.settings import SINGLE_THREADED_BLAS, PoolSettings

_log = logging.getLogger("foredraft.model")


def child_environment() -> dict[str, str]:
    # The child finds modules where this process does, and never in the working folder.
    search_path = os.pathsep.join(entry for entry in sys.path if entry)
    environment = {**SINGLE_THREADED_BLAS, **os.environ, "PYTHONPATH": search_path}
    environment.pop("FOREDRAFT_API_KEY", None)
    # On an abort ggml would attach a debugger for a backtrace, which delays the restart.
    environment.setdefault("GGML_NO_BACKTRACE", "1")
    return environment


class ModelProcess(asyncio.Protocol):
    """`on_exit` is called when a process that had loaded ends without being stopped.

    It is given the cause, and takes over the requests that the process had not yet read.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: PoolSettings,
        totals: ModelTotals,
        on_exit: Callable[[str, list[Generation]], None],
    ) -> None:
        self.info: EngineInfo | None = None
        self.load = EngineLoad()
        self.generations: dict[str, Generation] = {}
        self._spec = spec
        self._name = spec.recipe.model_name
        self._settings = settings
        self._totals = totals
        self._on_exit = on_exit
        self._reader = FrameReader()
        self._output: deque[str] = deque(maxlen=40)
        self._loaded_or_gone = asyncio.Event()
        self._disconnected = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()
        self._last_heard = 0.0
        self._stopped = False
        self._cause: ForedraftError | None = None

    @property
    def pid(self) -> int:
        return self._popen.pid

    async def start(self) -> None:
        """Returns once the model has loaded. If it raises, the process is gone."""
        ours = self._spawn()
        self._watcher = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(self._settings.load_seconds):
                await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=ours)
                level = _log.getEffectiveLevel()
                self._send(Start(self._spec, self._settings.engine_factory, level))
                await self._loaded_or_gone.wait()
        except TimeoutError:
            limit = f"{self._settings.load_seconds:g} s (--load-timeout)"
            await self.stop(ModelLoadError(f"Model '{self._name}' did not load within {limit}."))
        except BaseException:
            await self.stop()
            raise
        if self._cause is not None:
            raise ModelLoadError(str(self._cause))

    def submit(self, generation: Generation) -> None:
        if not self.generations:
            self._last_heard = time.monotonic()
            self._idle.clear()
        self.generations[generation.request.id] = generation
        generation.withdraw = self._withdraw
        generation.attempts += 1
        self._send(Submit(generation.request, generation.streamed))

    async def drain(self) -> None:
        await self._idle.wait()

    async def stop(self, error: ForedraftError | None = None) -> None:
        """Ends the process at once. Requests that it still holds fail with `error`."""
        self._stopped = True
        self._kill(error or ModelFailedError(f"Model '{self._name}' was unloaded."))
        await asyncio.shield(self._watcher)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnected.set()

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        for report in self._reader.feed(data):
            if isinstance(report, list):
                for item in report:
                    self._receive(item)
            elif isinstance(report, Ready):
                self.info, self.load = report.info, report.load
                self._loaded_or_gone.set()
            elif isinstance(report, Fatal):
                self._kill(report.error)

    def _receive(self, item: ReportItem) -> None:
        if isinstance(item, tuple):
            if generation := self.generations.get(item[0]):
                generation.deliver(unpack(item))
        elif isinstance(item, EngineLoad):
            self._totals.steps += item.steps - self.load.steps
            self._totals.outside_seconds += item.outside_seconds - self.load.outside_seconds
            self.load = item
        elif generation := self.generations.get(item.request_id):
            if isinstance(item, Accepted):
                generation.accept()
                return
            generation.deliver(item)
            if generation.summary is not None:
                del self.generations[item.request_id]
                if not self.generations:
                    self._idle.set()

    def _withdraw(self, generation: Generation) -> None:
        self._send(Cancel(generation.request.id))

    def _send(self, command: Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))

    def _spawn(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        try:
            # Linux ties the child's life to the thread that starts it, so this stays on the loop.
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "foredraft.workers.child", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                # Ctrl-C must reach the server alone, which lets running requests finish.
                process_group=0,
            )
        except OSError as error:
            ours.close()
            raise ModelLoadError(f"Cannot start a process for '{self._name}': {error}") from error
        finally:
            theirs.close()
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        return ours

    def _relay_output(self) -> None:
        levels = logging.getLevelNamesMapping()
        with cast(IO[bytes], self._popen.stdout) as output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                prefix, _, message = line.partition("\t")
                level, text = (levels[prefix], message) if prefix in levels else (None, line)
                if not text:
                    continue
                if level is None or level >= logging.ERROR:
                    self._output.append(text[:400])
                _log.log(level or logging.WARNING, "%s: %s", self._name, text)

    def _kill(self, cause: ForedraftError) -> None:
        self._cause = self._cause or cause
        self._popen.kill()
        self._disconnected.set()

    def _reap(self) -> int:
        try:
            # A dying process closes its socket a moment before it has an exit status.
            self._popen.wait(5)
        except subprocess.TimeoutExpired:
            self._popen.kill()
        status = self._popen.wait()
        cast(IO[bytes], self._popen.stdin).close()
        self._relay.join(2)
        return status

    async def _watch(self) -> None:
        await self._wait_for_death_or_hang()
        status = await asyncio.to_thread(self._reap)
        ending = describe_exit(status, list(self._output))
        self._cause = self._cause or ModelFailedError(
            f"The process of model '{self._name}' {ending}"
        )
        lost, self.generations = list(self.generations.values()), {}
        if self.info is not None and not self._stopped:
            unread = [generation for generation in lost if generation.may_retry]
            lost = [generation for generation in lost if not generation.may_retry]
            self._on_exit(str(self._cause), unread)
        for generation in lost:
            generation.fail(self._cause)
        self._idle.set()
        self._loaded_or_gone.set()

    async def _wait_for_death_or_hang(self) -> None:
        limit = self._settings.hang_seconds
        while not self._disconnected.is_set():
            try:
                await asyncio.wait_for(self._disconnected.wait(), limit / 4)
            except TimeoutError:
                if self.generations and time.monotonic() - self._last_heard > limit:
                    self._kill(
                        ModelFailedError(
                            f"Model '{self._name}' hung: it finished no step in {limit:g} s "
                            "(--hang-timeout), so its process was killed."
                        )
                    )
