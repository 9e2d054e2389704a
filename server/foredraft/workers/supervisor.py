"""One model's life: loading, serving, restarting after a crash, replacing and unloading."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine

from foredraft.contracts.errors import (
    ForedraftError,
    ModelFailedError,
    ModelLoadError,
    OverloadedError,
)
from foredraft.contracts.model import EngineLoad
from foredraft.workers.activity import ModelTotals
from foredraft.workers.generation import Generation
from foredraft.workers.opening import OpenModel
from foredraft.workers.process import ModelProcess
from foredraft.workers.settings import PoolSettings
from foredraft.workers.status import ModelState, ModelStatus

_log = logging.getLogger("foredraft.pool")


class Supervisor:
    """Unless the model is ready, requests are held, and the next load releases or fails them."""

    def __init__(
        self,
        name: str,
        settings: PoolSettings,
        totals: ModelTotals,
        make_room: Callable[["Supervisor"], Awaitable[None]],
    ) -> None:
        self.name = name
        self.state: ModelState = "unloaded"
        self.reason: str | None = None
        # None while the model is unloaded or has failed, so that its vocabulary is freed.
        self.model: OpenModel | None = None
        # Whether it counts against the limit on loaded models.
        self.has_room = False
        self.last_used = time.time()
        self._settings = settings
        self._totals = totals
        self._make_room = make_room
        self._process: ModelProcess | None = None
        self._held: dict[Generation, OpenModel] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._transition = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._ready_at = 0.0
        self._backoff = settings.first_backoff_seconds

    @property
    def requests(self) -> int:
        return len(self._held) + (len(self._process.generations) if self._process else 0)

    @property
    def idle(self) -> bool:
        return not (self.requests or self._waiters or self._transition.locked())

    def status(self) -> ModelStatus:
        process = self._process
        return ModelStatus(
            name=self.name,
            state=self.state,
            reason=self.reason,
            recipe=self.model.recipe if self.model else None,
            info=process.info if process else None,
            pid=process.pid if process else None,
            load=process.load if process else EngineLoad(),
            requests=self.requests,
            restarts=self._totals.restarts,
            last_used=self.last_used,
        )

    def submit(self, model: OpenModel, generation: Generation) -> None:
        self.last_used = time.time()
        if self.state == "ready":
            self._hand_over(model, generation)
            return
        self._hold(model, generation)
        self._load_soon(model)

    async def load(self, model: OpenModel) -> None:
        self.last_used = time.time()
        if self.state != "ready":
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            self._load_soon(model)
            await waiter

    async def replace(self, model: OpenModel) -> None:
        """The old process ends first: beside it, the new one would be fitted to less memory."""
        self._cancel_tasks()
        async with self._transition:
            previous = self.model
            self.state, self.reason = "loading", "Waiting for running requests to finish."
            await self._retire()
            error = await self._attempt(model)
            if error is None:
                return
            if previous is None or await self._attempt(previous) is not None:
                self._give_up(error)
            raise error

    async def unload(self) -> None:
        self._cancel_tasks()
        self._release(OverloadedError(f"Model '{self.name}' was unloaded while it was loading."))
        async with self._transition:
            self.state, self.reason = "unloading", None
            try:
                await self._retire()
            finally:
                self.state, self.model, self.has_room = "unloaded", None, False
        _log.info("Unloaded %s", self.name)

    async def close(self, error: ForedraftError) -> None:
        """Ends every request with `error`, without waiting for any."""
        tasks = self._cancel_tasks()
        self._release(error)
        self.state = "unloaded"
        if self._process is not None:
            await self._process.stop(error)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _load_soon(self, model: OpenModel) -> None:
        if self.model is None:
            self.state, self.reason, self.model = "loading", None, model
        if all(task.done() for task in self._tasks):
            self._spawn(self._load(model))

    async def _load(self, model: OpenModel) -> None:
        async with self._transition:
            # A replacement that ran meanwhile has already answered everyone who was waiting.
            if self.state in ("ready", "failed"):
                return
            if error := await self._attempt(model):
                self._give_up(error)

    async def _attempt(
        self, model: OpenModel, state: ModelState = "loading"
    ) -> ForedraftError | None:
        self.state, self.model = state, model
        process = ModelProcess(model.spec, self._settings, self._totals, self._restart_soon)
        try:
            if not self.has_room:
                await self._make_room(self)
            if state == "loading":
                self.reason = None
            _log.info("Loading %s", self.name)
            began = time.monotonic()
            await process.start()
        except ForedraftError as error:
            _log.error("Cannot load %s: %s", self.name, error)
            return error
        self._process, self.state, self.reason = process, "ready", None
        self._ready_at = time.monotonic()
        self._announce(process, self._ready_at - began)
        self._release(None)
        return None

    def _announce(self, process: ModelProcess, seconds: float) -> None:
        assert process.info is not None
        info = process.info
        _log.info(
            "Loaded %s in %.1f s: context %d, device %s, threads %d, kernels %s, drafters %s",
            self.name, seconds, info.context_size, info.device, info.threads, info.kernels,
            "+".join(info.drafters) or "none",
        )  # fmt: skip
        for sentence in info.degraded:
            _log.warning("%s: %s", self.name, sentence)

    def _give_up(self, error: ForedraftError) -> None:
        self.state, self.reason, self.model, self.has_room = "failed", str(error), None, False
        self._release(error)

    def _restart_soon(self, cause: str, unread: list[Generation]) -> None:
        _log.error("%s", cause)
        if self.state != "ready" or self.model is None:
            for generation in unread:
                generation.fail(ModelFailedError(cause))
            return
        for generation in unread:
            self._hold(self.model, generation)
        if time.monotonic() - self._ready_at > self._settings.longest_backoff_seconds:
            self._backoff = self._settings.first_backoff_seconds
        self._process, self.state, self.reason = None, "restarting", cause
        self._spawn(self._restart())

    async def _restart(self) -> None:
        while self.state == "restarting" and self.model is not None:
            self._totals.restarts += 1
            _log.info("Restarting %s in %g s", self.name, self._backoff)
            await asyncio.sleep(self._backoff)
            self._backoff = min(2 * self._backoff, self._settings.longest_backoff_seconds)
            async with self._transition:
                if error := await self._attempt(self.model, "restarting"):
                    self.reason = str(error)
                    self._release(error)

    async def _retire(self) -> None:
        if (process := self._process) is None:
            return
        try:
            await process.drain()
        finally:
            self._process = None
            await process.stop()

    def _release(self, error: ForedraftError | None) -> None:
        held, self._held = self._held, {}
        waiters, self._waiters = self._waiters, []
        for generation, model in held.items():
            if error is None:
                self._hand_over(model, generation)
            else:
                generation.fail(error)
        for waiter in waiters:
            if waiter.done():
                continue
            if error is None:
                waiter.set_result(None)
            else:
                waiter.set_exception(ModelLoadError(str(error)))

    def _hand_over(self, tokenized_for: OpenModel, generation: Generation) -> None:
        assert self._process is not None and self.model is not None
        if tokenized_for.stamp == self.model.stamp:
            self._process.submit(generation)
        else:
            message = f"The file of model '{self.name}' changed meanwhile. Send the request again."
            generation.fail(OverloadedError(message))

    def _hold(self, model: OpenModel, generation: Generation) -> None:
        self._held[generation] = model
        generation.withdraw = self._withdraw

    def _withdraw(self, generation: Generation) -> None:
        del self._held[generation]
        generation.end_unstarted()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(asyncio.create_task(work))

    def _cancel_tasks(self) -> list[asyncio.Task[None]]:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        return tasks
