"""One model's life: loading, serving, restarting after a crash, replacing and unloading."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine

from foredraft.contracts.errors import (
    ForedraftError,
    ModelFailedError,
    ModelLoadError,
    OverloadedError,
)
from foredraft.contracts.model import SchedulerStats
from foredraft.contracts.recipe import Task
from foredraft.workers.generation import Generation
from foredraft.workers.open_model import OpenModel
from foredraft.workers.preflight import needs_reload
from foredraft.workers.process.client import ModelProcess
from foredraft.workers.process.launcher import Starter
from foredraft.workers.settings import PoolSettings
from foredraft.workers.stats import Caller, ModelTotals
from foredraft.workers.status import ModelState, ModelStatus, announce

_log = logging.getLogger("foredraft.pool")

Undo = Callable[[], None] | None


class Supervisor:
    """Unless the model is ready, requests are held, and the next load releases or fails them."""

    def __init__(
        self,
        name: str,
        settings: PoolSettings,
        totals: ModelTotals,
        make_room: Callable[["Supervisor", OpenModel], Awaitable[Undo]],
        starter: Starter,
    ) -> None:
        self.name = name
        self.state: ModelState = "unloaded"
        self.reason: str | None = None
        # None while the model is unloaded or has failed, so that its vocabulary is freed.
        self.model: OpenModel | None = None
        # The task whose limit on loaded models it counts against.
        self.place: Task | None = None
        # It was named at startup, or an admin loaded it. It makes way only for another such model.
        self.protected = False
        self.last_used = time.time()
        # On the monotonic clock: until then it is not unloaded for another while it is busy.
        self.turn_ends = float("inf")
        self.starter = starter
        self._settings = settings
        self._totals = totals
        self._make_room = make_room
        self._process: ModelProcess | None = None
        self._waiting = Waiting()
        self._holding = self._closed = False
        self._transition = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._idle_timer: asyncio.TimerHandle | None = None
        self._undo_eviction: Undo = None
        self._ready_at = 0.0
        self._backoff = settings.first_backoff_seconds
        self._failed_at: float | None = None

    @property
    def requests(self) -> int:
        running = len(self._process.generations) if self._process else 0
        return running + len(self._waiting.requests)

    @property
    def drained(self) -> bool:
        return not (self._transition.locked() or (self._process and self._process.generations))

    @property
    def idle(self) -> bool:
        return self.drained and not self._waiting

    def status(self) -> ModelStatus:
        process = self._process
        return ModelStatus(
            name=self.name,
            state=self.state,
            reason=self.reason,
            recipe=self.model.given if self.model else None,
            info=process.info if process else None,
            pid=process.pid if process else None,
            load=process.load if process else SchedulerStats(),
            requests=self.requests,
            restarts=self._totals.restarts,
            last_used=self.last_used,
            task=self.model.task if self.model else None,
            failed_at=self._failed_at if self.state == "failed" else None,
        )

    def status_seen_by(self, caller: Caller) -> ModelStatus:
        """To a caller who is no admin, it looks as if no other key had sent a request."""
        status = self.status()
        if caller.is_admin:
            return status
        held = [*(self._process.generations.values() if self._process else ())]
        own = {g.request.id for g in (*held, *self._waiting.requests) if caller.sees(g.key)}
        progress = tuple(each for each in status.load.progress if each.request_id in own)
        running = len({each.request_id for each in progress})
        load = SchedulerStats(running=running, cost_curve=status.load.cost_curve, progress=progress)
        return dataclasses.replace(status, load=load, requests=len(own), last_used=None)

    def submit(self, model: OpenModel, generation: Generation) -> None:
        self.last_used = time.time()
        if self.state == "ready" and not self._holding:
            self._hand_over(model, generation)
            return
        self._waiting.add_request(model, generation)
        if self.state != "ready":
            self._load_soon(model)

    async def load(self, model: OpenModel) -> None:
        self.touch()
        if self.state != "ready":
            loaded = self._waiting.add_load()
            self._load_soon(model)
            await loaded

    def touch(self) -> None:
        """The model was used, so its idle time starts again."""
        self.last_used = time.time()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if self.model and (seconds := self.model.recipe.recipe_options.idle_unload_seconds):
            self._idle_timer = asyncio.get_running_loop().call_later(seconds, self._unload_if_idle)

    async def replace(self, model: OpenModel) -> None:
        """The old process ends first: beside it, the new one would be fitted to less memory."""
        if self._adopt(model):
            return
        if self.state == "ready":
            try:
                await self.starter.check(model)
            except ForedraftError:
                self._totals.load_failures += 1
                raise
        self._cancel_tasks()
        async with self._transition:
            if self._adopt(model):
                return
            previous = self.model
            self.state, self.reason = "loading", "Waiting for running requests to finish."
            await self._retire()
            error = await self._attempt(model)
            if error is None:
                return
            if previous is None or await self._attempt(previous) is not None:
                self.give_up(error)
            raise error

    async def unload(self) -> None:
        self._waiting.fail(OverloadedError(f"Model '{self.name}' was unloaded as it was loading."))
        await self.make_way()

    async def make_way(self) -> None:
        """Unloads once running requests have ended. Those that wait then load it again."""
        self._cancel_tasks()
        async with self._transition:
            model, self.state, self.reason = self.model, "unloading", None
            try:
                await self._retire()
            finally:
                self.state, self.model, self.place, self._holding = "unloaded", None, None, False
        _log.info("Unloaded %s", self.name)
        if self._waiting and model is not None:
            self.bring_back(model)

    def bring_back(self, model: OpenModel) -> None:
        if self.state == "unloaded":
            self._load_soon(model)

    def hold_new_requests(self, holding: bool) -> None:
        self._holding = holding
        if not holding and self.state == "ready":
            self._waiting.release(self._hand_over)

    def give_up(self, error: ForedraftError) -> None:
        self.state, self.reason, self.model, self.place = "failed", str(error), None, None
        self._failed_at = time.time()
        self._waiting.fail(error)
        undo, self._undo_eviction = self._undo_eviction, None
        if undo is not None:
            undo()

    async def close(self, error: ForedraftError) -> None:
        """Ends every request with `error` at once, and then waits for the disk cache."""
        tasks = self._cancel_tasks()
        self._waiting.fail(error)
        self.state, self._closed = "unloaded", True
        if self._process is not None:
            await self._process.shut_down(error)
        await asyncio.gather(*tasks, return_exceptions=True)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def _adopt(self, model: OpenModel) -> bool:
        """Puts new settings into force in the running process, if it can take them."""
        old, info = self.model, self._process.info if self._process else None
        if self.state != "ready" or old is None or old.files != model.files:
            return False
        bounds_moved = old.recipe.speculative_config != model.recipe.speculative_config
        if needs_reload(old.recipe, model.recipe) or (bounds_moved and info and info.static_shapes):
            return False
        self.model = model
        self.touch()
        return True

    def _unload_if_idle(self) -> None:
        if self.idle and self.state in ("ready", "restarting"):
            _log.info("%s has been idle for its idle_unload_seconds", self.name)
            # It is not among the tasks that a load or an unload cancels.
            self._unloading = asyncio.create_task(self.make_way())

    def _load_soon(self, model: OpenModel) -> None:
        if self._closed:
            return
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
                self.give_up(error)

    async def _attempt(
        self, model: OpenModel, state: ModelState = "loading"
    ) -> ForedraftError | None:
        if self._closed:
            return OverloadedError("The server is shutting down.")
        self.state, self.model, self.turn_ends = state, model, float("inf")
        try:
            if self.place != model.task:
                self.place = None
                self._undo_eviction = await self._make_room(self, model)
            if state == "loading":
                self.reason = None
            _log.info("Loading %s", self.name)
            began = time.monotonic()
            self.model, process = await self.starter.start(model, self._restart_soon)
        except Exception as cause:
            # Were any to escape, the model would be loading or restarting for good.
            error = cause if isinstance(cause, ForedraftError) else ModelLoadError(repr(cause))
            _log.error("Cannot load %s: %s", self.name, error, exc_info=error is not cause)
            self._totals.load_failures += 1
            self.turn_ends = 0.0
            if self._undo_eviction is not None:
                self.starter.note_wasted_eviction(model, error)
            return error
        self._process, self.state, self.reason, self._undo_eviction = process, "ready", None, None
        self._ready_at = time.monotonic()
        self.turn_ends = self._ready_at + max(self._settings.turn_seconds, self._ready_at - began)
        announce(self.status(), self._ready_at - began)
        self.touch()
        self._waiting.release(self._hand_over)
        return None

    def _restart_soon(self, cause: str, unread: list[Generation]) -> None:
        _log.error("%s", cause)
        if self.state != "ready" or self.model is None:
            for generation in unread:
                generation.fail(ModelFailedError(cause))
            return
        for generation in unread:
            self._waiting.add_request(self.model, generation)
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
                    self._waiting.fail(error)

    async def _retire(self) -> None:
        if (process := self._process) is None:
            return
        try:
            await process.drain()
            await process.shut_down()
        finally:
            self._process = None
            await process.stop()

    def _hand_over(self, tokenized_for: OpenModel, generation: Generation) -> None:
        assert self._process is not None and self.model is not None
        if tokenized_for.files[0] != self.model.files[0]:
            message = f"The file of model '{self.name}' changed meanwhile. Send the request again."
            generation.fail(OverloadedError(message))
            return
        in_force = self.model.recipe.speculative_config
        loaded = self._process.spec.recipe.speculative_config
        if generation.request.speculation is None and in_force != loaded:
            generation.request = dataclasses.replace(generation.request, speculation=in_force)
        self._process.submit(generation)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(asyncio.create_task(work))

    def _cancel_tasks(self) -> list[asyncio.Task[None]]:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        return tasks


class Waiting:
    def __init__(self) -> None:
        # Each request, with the model that it was tokenized for.
        self.requests: dict[Generation, OpenModel] = {}
        self.loads: list[asyncio.Future[None]] = []

    def __bool__(self) -> bool:
        return bool(self.requests or self.loads)

    def add_request(self, model: OpenModel, generation: Generation) -> None:
        self.requests[generation] = model
        generation.withdraw = self._withdraw

    def add_load(self) -> asyncio.Future[None]:
        self.loads.append(asyncio.get_running_loop().create_future())
        return self.loads[-1]

    def release(self, hand_over: Callable[[OpenModel, Generation], None]) -> None:
        requests, loads = self._take()
        for generation, model in requests.items():
            hand_over(model, generation)
        for load in loads:
            load.set_result(None)

    def fail(self, error: ForedraftError) -> None:
        requests, loads = self._take()
        for generation in requests:
            generation.fail(error)
        for load in loads:
            load.set_exception(ModelLoadError(str(error)))

    def _take(self) -> tuple[dict[Generation, OpenModel], list[asyncio.Future[None]]]:
        requests, loads = self.requests, [load for load in self.loads if not load.done()]
        self.requests, self.loads = {}, []
        return requests, loads

    def _withdraw(self, generation: Generation) -> None:
        del self.requests[generation]
        generation.end_unstarted()
