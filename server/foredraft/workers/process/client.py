"""The server's end of one model process, from its start to its exit."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

from foredraft.children.child import Child
from foredraft.children.protocol import Call, ChildError, FrameReader, Result, frame
from foredraft.contracts.errors import (
    ForedraftError,
    ModelFailedError,
    ModelFileChangedError,
    ModelLoadError,
)
from foredraft.contracts.model import EngineInfo, ModelSpec, SchedulerStats
from foredraft.contracts.requests import IdlePrefillRequest
from foredraft.workers.generation import Generation
from foredraft.workers.identity import identify
from foredraft.workers.process.messages import (
    Accepted,
    Cancel,
    Command,
    CountImageTokens,
    Fatal,
    ImageTokens,
    LimitCache,
    Ready,
    ReportItem,
    Shutdown,
    Submit,
    unpack,
)
from foredraft.workers.process.prompts import ChatSupport
from foredraft.workers.settings import PoolSettings
from foredraft.workers.stats import ModelTotals

_log = logging.getLogger("foredraft.model")

# A process that answers no cancellation in this time is in no state to save anything.
_LAST_STEP_SECONDS = 12.0
_MEMORY_ADVICE = "Lower ctx_size or parallel, use a smaller quantization, or unload another model."


class ModelProcess(asyncio.Protocol):
    """Whoever submits requests must wait for its `exit`, and then call `take_requests`."""

    def __init__(self, spec: ModelSpec, settings: PoolSettings, totals: ModelTotals) -> None:
        self.spec = spec
        self.load = SchedulerStats()
        self.generations: dict[str, Generation] = {}
        self.counting: dict[str, asyncio.Future[dict[str, int]]] = {}
        self._name = spec.recipe.model_name
        self._files = identify(spec)
        self._settings = settings
        self._totals = totals
        self._info: EngineInfo | None = None
        self._support: ChatSupport | None = None
        self._reader = FrameReader()
        self._loaded_or_gone = asyncio.Event()
        self._disconnected = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()
        self._reads = 0
        self.stopped = False
        self._cause: ForedraftError | None = None

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def info(self) -> EngineInfo | None:
        if self._info is None or (support := self._support) is None:
            return self._info
        degraded = (*self._info.degraded, *support.degraded)
        return dataclasses.replace(self._info, tool_format=support.tool_format, degraded=degraded)

    async def start(
        self, spare: Child | None = None, support: Awaitable[ChatSupport] | None = None
    ) -> None:
        """Returns once the model has loaded. If it raises, the process is gone."""
        settings = self._settings
        try:
            # Linux ties its life to this thread, which as the event loop's lasts long enough.
            self._child = spare or Child("model")
        except ChildError as error:
            # The system's own error tells a shortage, which passes, from a model's fault.
            message = f"The process of model '{self._name}' {error}"
            raise ModelLoadError(message) from error.__cause__
        self._child.log_as = self._name
        self._watcher = asyncio.create_task(self._watch())
        try:
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda: self, sock=self._child.socket)
            factory = settings.factory_for(self.spec.recipe)
            arguments = (self.spec, factory, _log.getEffectiveLevel(), settings.hang_seconds)
            self._send(Call("foredraft.workers.process.loop:serve", arguments, takes_socket=True))
            in_time = await _watchdog(self._loaded_or_gone, settings.load_seconds)
            if support is not None and in_time and self._cause is None:
                self._support = await support
        except BaseException:
            await self.stop()
            raise
        if not in_time:
            limit = f"{settings.load_seconds:g} s (--load-timeout)"
            await self.stop(ModelLoadError(f"Model '{self._name}' did not load within {limit}."))
        if self._cause is not None:
            raise ModelLoadError(str(self._cause))

    def submit(self, generation: Generation) -> None:
        self._idle.clear()
        self.generations[generation.request.id] = generation
        generation.attempts += 1
        self._send(Submit(generation.request, generation.streamed))

    def prefill_when_idle(self, request: IdlePrefillRequest) -> None:
        self._send(Submit(request, streamed=True))

    async def count_image_tokens(self, command: CountImageTokens) -> dict[str, int] | None:
        """None if the process ends or hangs first."""
        counted = self.counting[command.request_id] = asyncio.Future()
        try:
            self._send(command)
            ends: list[asyncio.Future[Any]] = [counted, self._watcher]
            limit = self._settings.hang_seconds
            await asyncio.wait(ends, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self.counting[command.request_id]
        return counted.result() if counted.done() else None

    def abort(self, generation: Generation) -> None:
        self._send(Cancel(generation.request.id))

    def limit_cache(self, size: int) -> None:
        self._send(LimitCache(size))

    async def exit(self) -> ForedraftError:
        """Waits until the process is gone, and says why."""
        return await asyncio.shield(self._watcher)

    def take_requests(self) -> list[Generation]:
        taken, self.generations = list(self.generations.values()), {}
        self._idle.set()
        return taken

    async def drain(self) -> None:
        await self._idle.wait()

    async def shut_down(self, error: ForedraftError | None = None) -> None:
        """Gives the process bounded time to write its disk cache. Requests fail with `error`."""
        if self.stopped:
            await asyncio.shield(self._watcher)
            return
        self.stopped = True
        error = error or self._unloaded()
        for generation in list(self.generations.values()):
            self.abort(generation)
            generation.fail(error)
        limit = self._settings.flush_seconds
        try:
            if await _watchdog(self._idle, min(limit, _LAST_STEP_SECONDS)):
                self._send(Shutdown())
                if not await _watchdog(self._disconnected, limit):
                    _log.warning(
                        "%s did not finish writing its disk cache in %g s (--flush-timeout)",
                        self._name, limit,
                    )  # fmt: skip
        finally:
            await self.stop(error)

    async def stop(self, error: ForedraftError | None = None) -> None:
        """Ends the process at once. Requests that it still holds fail with `error`."""
        self.kill(error)
        await asyncio.shield(self._watcher)

    def kill(self, error: ForedraftError | None = None) -> None:
        self.stopped = True
        self._kill(error or self._unloaded())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnected.set()

    def data_received(self, data: bytes) -> None:
        self._reads += 1
        for report in self._reader.feed(data):
            if isinstance(report, list):
                for item in report:
                    self._receive(item)
            elif isinstance(report, Ready):
                self._info, self.load = report.info, report.load
                self._loaded_or_gone.set()
            elif isinstance(report, Fatal):
                self._kill(report.error)
            elif isinstance(report, Result) and report.error:
                self._kill(ModelLoadError(f"Model '{self._name}' could not start: {report.error}"))

    def _receive(self, item: ReportItem) -> None:
        if isinstance(item, tuple):
            if generation := self.generations.get(item[0]):
                generation.deliver(unpack(item))
        elif isinstance(item, EngineInfo):
            self._info = item
        elif isinstance(item, ImageTokens):
            if counted := self.counting.get(item.request_id):
                counted.set_result(item.counts)
        elif isinstance(item, SchedulerStats):
            self._totals.steps += item.steps - self.load.steps
            self._totals.outside_seconds += item.outside_seconds - self.load.outside_seconds
            for outcome, tokens in item.idle_prefill_tokens.items():
                before = self.load.idle_prefill_tokens.get(outcome, 0)
                self._totals.idle_prefill_tokens[outcome] += tokens - before
            self.load = item
            for progress in item.progress:
                if generation := self.generations.get(progress.request_id):
                    generation.update(progress)
        elif generation := self.generations.get(item.request_id):
            if isinstance(item, Accepted):
                generation.accept(item.at)
                return
            generation.deliver(item)
            if generation.summary is not None:
                del self.generations[item.request_id]
                if not self.generations:
                    self._idle.set()

    def _send(self, command: Call | Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))

    def _unloaded(self) -> ForedraftError:
        return ModelFailedError(f"Model '{self._name}' was unloaded.")

    def _kill(self, cause: ForedraftError) -> None:
        self._cause = self._cause or cause
        self._child.kill()
        self._disconnected.set()

    async def _watch(self) -> ForedraftError:
        limit = self._settings.hang_seconds
        if not await _watchdog(self._disconnected, limit, self._progress):
            self._kill(
                ModelFailedError(
                    f"Model '{self._name}' hung: it made no progress in {limit:g} s "
                    "(--hang-timeout), so its process was killed."
                )
            )
        ending = await asyncio.to_thread(self._child.reap, _MEMORY_ADVICE)
        # A mapped file that is cut short kills the process before it can say so.
        if overwritten := [file.path for file in self._files if file.overwritten]:
            self._cause = self._cause or ModelFileChangedError(overwritten[0])
        self._cause = self._cause or ModelFailedError(
            f"The process of model '{self._name}' {ending}"
        )
        self._loaded_or_gone.set()
        return self._cause

    def _progress(self) -> object:
        """A process with nothing to do is never hung."""
        return self._reads if self.generations else object()


async def _watchdog(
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
