"""Keeps the loaded models within their limit, and gives each model its time slice."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection

from foredraft.contracts.errors import ForbiddenError, ModelLoadError
from foredraft.contracts.recipe import Task
from foredraft.workers.open_model import OpenModel
from foredraft.workers.settings import PoolSettings
from foredraft.workers.supervisor import Supervisor

_POLL_SECONDS = 0.05


class ModelSlots:
    """Each task has a limit of its own, so an embedding model never unloads a chat model."""

    def __init__(
        self, supervisors: Collection[Supervisor], limit: int, settings: PoolSettings
    ) -> None:
        self._supervisors = supervisors
        self._limit = limit
        self._settings = settings
        # A lock wakes its waiters in order, so models load in the order they were asked for.
        self._queues: dict[Task, asyncio.Lock] = defaultdict(asyncio.Lock)

    def check(self, name: str, task: Task) -> None:
        """Raises if a model that is not protected could get no slot."""
        holders = self._holders(task)
        if sum(each.protected for each in holders) >= self._limit:
            raise ForbiddenError(
                f"Model '{name}' is not loaded, and only an admin key may unload "
                f"{' or '.join(repr(each.name) for each in holders)} to make room for it. Use a "
                "loaded model, or have the server's --max-loaded-models raised."
            )

    async def acquire(self, newcomer: Supervisor, model: OpenModel) -> None:
        """Gives the newcomer a slot, and notes in it which models made way."""
        checked = False
        if len(self._holders(model.task)) >= self._limit:
            newcomer.reason = f"All {self._limit} slots (--max-loaded-models) are taken. Waiting."
        async with self._queues[model.task]:
            while len(self._holders(model.task)) >= self._limit:
                if not checked:
                    await newcomer.check(model)
                    checked = True
                elif (victim := await self._next_victim(newcomer, model.task)) and victim.model:
                    newcomer.evicted[victim] = victim.model
                    await asyncio.shield(victim.make_way())
            newcomer.slot = model.task

    def _holders(self, task: Task) -> list[Supervisor]:
        return [each for each in self._supervisors if each.slot == task]

    def _long_idle(self, supervisor: Supervisor) -> bool:
        return time.time() - supervisor.last_used > self._settings.slice_seconds

    async def _next_victim(self, newcomer: Supervisor, task: Task) -> Supervisor | None:
        """The least recently used idle model, or a busy one whose running requests have ended.

        One busy model at a time holds its new requests back. If a long reply keeps it running,
        another is tried, and each round waits twice as long. None if a slot came free.
        """
        deadline = time.monotonic() + self._settings.load_seconds
        wait, until = self._settings.slice_seconds, 0.0
        draining: Supervisor | None = None
        victim: Supervisor | None = None
        tried: set[Supervisor] = set()
        try:
            while len(holders := self._holders(task)) >= self._limit:
                if not newcomer.protected:
                    self.check(newcomer.name, task)
                    holders = [each for each in holders if not each.protected]
                now = time.monotonic()
                free = [e for e in holders if e.idle or (e is draining and e.drained)]
                if any(e.slice_ends > now and not e.idle for e in holders):
                    # A model that has just come may soon be idle, and one in use should stay.
                    free = [e for e in free if e.slice_ends > now or self._long_idle(e)]
                    until = max(until, now + _POLL_SECONDS)
                if free:
                    victim = min(free, key=lambda each: each.last_used)
                    return victim
                if now > deadline:
                    raise ModelLoadError(
                        f"All {self._limit} loaded models (--max-loaded-models) stayed busy for "
                        f"{self._settings.load_seconds:g} s (--load-timeout)."
                    )
                if now >= until and (due := [each for each in holders if each.slice_ends <= now]):
                    if tried.issuperset(due):
                        tried, wait = set(), 2 * wait
                    chosen = min(set(due) - tried, key=lambda each: each.slice_ends)
                    if draining not in (None, chosen):
                        draining.hold_new_requests(False)
                    draining, until = chosen, now + wait
                    draining.hold_new_requests(True)
                    tried.add(draining)
                await asyncio.sleep(_POLL_SECONDS)
            return None
        finally:
            if draining is not None and draining is not victim:
                draining.hold_new_requests(False)
