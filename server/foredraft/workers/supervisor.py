"""One model's life: loading, serving, restarting after a crash, replacing and unloading."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING

from foredraft.contracts.errors import ForedraftError, ModelLoadError, OverloadedError
from foredraft.contracts.model import SchedulerStats
from foredraft.contracts.placement import Placement
from foredraft.contracts.recipe import Task
from foredraft.contracts.requests import IdlePrefillRequest
from foredraft.workers.generation import Generation
from foredraft.workers.held_requests import HeldRequests
from foredraft.workers.open_model import OpenModel
from foredraft.workers.preflight import needs_reload
from foredraft.workers.process.client import ModelProcess
from foredraft.workers.process.launcher import Launcher
from foredraft.workers.process.messages import CountImageTokens
from foredraft.workers.settings import PoolSettings
from foredraft.workers.stats import OPERATOR, Caller, ModelTotals
from foredraft.workers.status import ModelState, ModelStatus, announce

if TYPE_CHECKING:
    from foredraft.workers.eviction import ModelSlots

_log = logging.getLogger("foredraft.pool")

_EXPIRY_POLL_SECONDS = 0.1


class Supervisor:
    """Unless the model is ready, requests are held, and the next load releases or fails them."""

    def __init__(
        self,
        name: str,
        settings: PoolSettings,
        totals: ModelTotals,
        slots: "ModelSlots",
        launcher: Launcher,
    ) -> None:
        self.name = name
        self.state: ModelState = "unloaded"
        self.reason: str | None = None
        # None while the model is unloaded or has failed, so that its vocabulary is freed.
        self.model: OpenModel | None = None
        # The task whose limit on loaded models it counts against.
        self.slot: Task | None = None
        # It was named at startup, or an admin loaded it. It makes way only for another such model.
        self.protected = False
        # It was named at startup, so it is the last to make way.
        self.served = False
        # Where its memory is, or is planned to be. It counts while the model has a slot.
        self.placement: Placement | None = None
        # Seconds of idleness, in place of the recipe's `idle_unload_seconds`.
        self.keep_alive: float | None = None
        # On the monotonic clock: until then it is not unloaded for another while it is busy.
        self.slice_ends = float("inf")
        self._touched_at = time.time()
        self._launcher = launcher
        self._settings = settings
        self.totals = totals
        self._slots = slots
        self._process: ModelProcess | None = None
        self._held = HeldRequests()
        self._holding = self._closed = False
        self._transition = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._idle_timer: asyncio.TimerHandle | None = None
        self._ready_at = 0.0
        self._backoff = settings.first_backoff_seconds
        self._failed_at: float | None = None

    @property
    def generations(self) -> list[Generation]:
        running = self._process.generations.values() if self._process else ()
        return [*running, *self._held.generations]

    @property
    def pinned(self) -> bool:
        return self.model is not None and self.model.given.pinned

    @property
    def memory_bytes(self) -> int:
        return self.placement.used_bytes if self.placement and self.slot else 0

    @property
    def loading(self) -> bool:
        return self._transition.locked() and self.state in ("loading", "restarting")

    @property
    def last_used(self) -> float:
        return max(self._touched_at, self.totals.last_ended_at)

    @property
    def expires_at(self) -> float | None:
        if self.model is None:
            return None
        seconds = self.keep_alive
        if seconds is None:
            seconds = self.model.recipe.recipe_options.idle_unload_seconds or math.inf
        return self.last_used + seconds if seconds < math.inf else None

    @property
    def drained(self) -> bool:
        works = self._process and (self._process.generations or self._process.counting)
        return not (self._transition.locked() or works)

    @property
    def idle(self) -> bool:
        return self.drained and not self._held

    def status(self, caller: Caller = OPERATOR) -> ModelStatus:
        process = self._process
        status = ModelStatus(
            name=self.name,
            state=self.state,
            reason=self.reason,
            recipe=self.model.given if self.model else None,
            info=process.info if process else None,
            pid=process.pid if process else None,
            load=process.load if process else SchedulerStats(),
            requests=len(self.generations),
            restarts=self.totals.restarts,
            last_used=self.last_used,
            expires_at=self.expires_at,
            memory_bytes=self.memory_bytes,
            task=self.model.task if self.model else None,
            failed_at=self._failed_at if self.state == "failed" else None,
        )
        if caller.is_admin:
            return status
        return status.only_of({e.request.id for e in self.generations if caller.sees(e.key)})

    def submit(self, model: OpenModel, generation: Generation) -> None:
        self._touched_at = time.time()
        self._held.generations[generation] = model
        self._release()
        if self.state != "ready":
            self._load_soon(model)

    def prefill_when_idle(self, model: OpenModel, request: IdlePrefillRequest) -> None:
        if self.state == "ready" and self._process and self.model is model:
            self._process.prefill_when_idle(request)

    async def load(self, model: OpenModel) -> None:
        self.touch()
        if self.state != "ready":
            self._held.loads.append(loaded := asyncio.get_running_loop().create_future())
            self._load_soon(model)
            await loaded

    async def count_image_tokens(
        self, model: OpenModel, command: CountImageTokens
    ) -> dict[str, int] | None:
        await self.load(model)
        return await self._process.count_image_tokens(command) if self._process else None

    def abort(self, generation: Generation) -> None:
        if self._held.generations.pop(generation, None):
            generation.end_unstarted()
        elif self._process is not None:
            self._process.abort(generation)

    def touch(self) -> None:
        """The model was used, so its idle time starts again."""
        self._touched_at = time.time()
        self._check_expiry()

    async def replace(self, model: OpenModel) -> None:
        """The old process ends first: beside it, the new one would be fitted to less memory."""
        if self._adopt(model):
            return
        if self.state == "ready":
            try:
                await self._slots.check_load(model)
            except ForedraftError:
                self.totals.load_failures += 1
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
        self._held.fail(OverloadedError(f"Model '{self.name}' was unloaded as it was loading."))
        await self.make_way()

    async def make_way(self) -> None:
        """Unloads once running requests have ended. Those that wait then load it again."""
        self._cancel_tasks()
        async with self._transition:
            model, self.state, self.reason = self.model, "unloading", None
            try:
                await self._retire()
            finally:
                self.state, self.model, self.slot, self._holding = "unloaded", None, None, False
        _log.info("Unloaded %s", self.name)
        self._launcher.warm_up()
        self.keep_alive = None
        self._slots.share_spare_memory()
        if self._held and model is not None:
            self.bring_back(model)

    def limit_cache(self, size: int) -> None:
        if self._process is not None:
            self._process.limit_cache(size)

    def bring_back(self, model: OpenModel) -> None:
        if self.state == "unloaded":
            self._load_soon(model)

    def hold_new_requests(self, holding: bool) -> None:
        self._holding = holding
        self._release()

    def give_up(self, error: ForedraftError) -> None:
        self.state, self.reason, self.model, self.slot = "failed", str(error), None, None
        self._failed_at = time.time()
        self._held.fail(error)
        self._slots.give_back(self)

    async def close(self, error: ForedraftError) -> None:
        """Ends every request with `error` at once, and then waits for the disk cache."""
        tasks = self._cancel_tasks()
        self._held.fail(error)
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

    def _check_expiry(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if (expires_at := self.expires_at) is None:
            return
        left = expires_at - time.time()
        if left <= 0 and self.idle and self.state in ("ready", "restarting"):
            _log.info("%s has been idle for as long as it is kept", self.name)
            # It is not among the tasks that a load or an unload cancels.
            self._unloading = asyncio.create_task(self.make_way())
        else:
            delay = max(left, _EXPIRY_POLL_SECONDS)
            self._idle_timer = asyncio.get_running_loop().call_later(delay, self._check_expiry)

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
        self.state, self.model, self.slice_ends = state, model, float("inf")
        try:
            memory_limit = await self._slots.acquire(self, model)
            if state == "loading":
                self.reason = None
            _log.info("Loading %s", self.name)
            began = time.monotonic()
            self.model, process = await self._launcher.start(model, self.totals, memory_limit)
        except Exception as cause:
            # Were any to escape, the model would be loading or restarting for good.
            error = cause if isinstance(cause, ForedraftError) else ModelLoadError(repr(cause))
            _log.error("Cannot load %s: %s", self.name, error, exc_info=error is not cause)
            self.totals.load_failures += 1
            self._slots.note_failure(self, model, error)
            return error
        self._process, self.state, self.reason = process, "ready", None
        self._supervising = asyncio.create_task(self._supervise(process))
        self._ready_at = time.monotonic()
        self.placement = (process.info and process.info.placement) or self.placement
        self._slots.note_load(self, self._ready_at - began)
        self.totals.loads += 1
        self.totals.last_load_seconds = self._ready_at - began
        announce(self.status(), self._ready_at - began)
        self.touch()
        self._held.release(process, self.model)
        return None

    async def _supervise(self, process: ModelProcess) -> None:
        """Restarts a process that ends unasked. The next one gets the requests it had not read."""
        cause = await process.exit()
        if not process.stopped:
            _log.error("%s", cause)
        model = self.model if self.state == "ready" and not process.stopped else None
        for generation in process.take_requests():
            if model and generation.may_retry:
                self._held.generations[generation] = model
            else:
                generation.fail(cause)
        if model is None:
            return
        if time.monotonic() - self._ready_at > self._settings.longest_backoff_seconds:
            self._backoff = self._settings.first_backoff_seconds
        self._process, self.state, self.reason = None, "restarting", str(cause)
        self._spawn(self._restart())

    async def _restart(self) -> None:
        while self.state == "restarting" and self.model is not None:
            self.totals.restarts += 1
            _log.info("Restarting %s in %g s", self.name, self._backoff)
            await asyncio.sleep(self._backoff)
            self._backoff = min(2 * self._backoff, self._settings.longest_backoff_seconds)
            async with self._transition:
                if error := await self._attempt(self.model, "restarting"):
                    self.reason = str(error)
                    self._held.fail(error)

    async def _retire(self) -> None:
        if (process := self._process) is None:
            return
        try:
            await process.drain()
            await process.shut_down()
        finally:
            self._process = None
            await process.stop()

    def _release(self) -> None:
        if self.state == "ready" and not self._holding:
            assert self._process is not None and self.model is not None
            self._held.release(self._process, self.model)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(asyncio.create_task(work))

    def _cancel_tasks(self) -> list[asyncio.Task[None]]:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        return tasks
