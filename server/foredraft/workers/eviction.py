"""Keeps the loaded models within their number and their memory, and gives each its time slice."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from foredraft.contracts.errors import ForbiddenError, ForedraftError, ModelLoadError
from foredraft.contracts.placement import DeviceUse, Placement
from foredraft.contracts.recipe import Task
from foredraft.loading.fit.budget import GPU_MARGIN, HOST_MARGIN
from foredraft.workers.open_model import OpenModel
from foredraft.workers.preflight import check_before_loading, plan_model
from foredraft.workers.settings import PoolSettings
from foredraft.workers.supervisor import Supervisor

_log = logging.getLogger("foredraft.pool")

_POLL_SECONDS = 0.05
# A fitted context grows into whatever memory is free. Only this much of it unloads other models.
_CLAIMED_CONTEXT = 32768


class ModelSlots:
    """Each task has a number of slots of its own. Memory is common to all."""

    def __init__(
        self, supervisors: Collection[Supervisor], limit: int, settings: PoolSettings
    ) -> None:
        self._supervisors = supervisors
        self._limit = limit
        self._settings = settings
        self._budget = settings.memory_budget
        # A lock wakes its waiters in order, so models load in the order they were asked for.
        self._queues: dict[Task, asyncio.Lock] = defaultdict(asyncio.Lock)
        # By the name of a model that is loading: those that made way, and come back if it fails.
        self._evicted: dict[str, dict[Supervisor, OpenModel]] = {}
        # By name: the files and recipe whose load failed after an eviction; why; until when.
        self._wasted: dict[str, tuple[object, str, float]] = {}

    def holders(self, *, but: str | None = None) -> list[Supervisor]:
        return [each for each in self._supervisors if each.slot and each.name != but]

    def check(self, name: str, task: Task) -> None:
        """Raises if a model that is not protected could get no slot."""
        peers = [each for each in self.holders() if each.slot == task]
        if sum(each.protected for each in peers) >= self._limit:
            raise _refusal(name, peers, "--max-loaded-models")

    async def check_load(self, model: OpenModel, *, planned: bool = False) -> None:
        """Raises if loading the model is sure to fail, or has just cost another its slot."""
        attempt, reason, until = self._wasted.get(model.name, (None, "", 0.0))
        if attempt == (model.files, model.given) and time.monotonic() < until:
            raise ModelLoadError(reason)
        # A plan raises all that the built-in engines' check would.
        if not (planned and self._settings.has_own_engine):
            factory = self._settings.factory_for(model.recipe)
            await asyncio.to_thread(check_before_loading, model.spec, factory)

    async def acquire(self, newcomer: Supervisor, model: OpenModel) -> int | None:
        """Gives the newcomer a slot, once others have made way. Returns its limit on memory."""
        restarts = newcomer.state == "restarting"
        if newcomer.slot == model.task and not self._needs_plan(newcomer, model, restarts):
            return None
        newcomer.slot = newcomer.placement = None
        if (queue := self._queues[model.task]).locked():
            newcomer.reason = "Waiting for other models to load."
        async with queue:
            plan, checked = None, False
            while True:
                if self._budget and any(each.loading for each in self.holders()):
                    # Until a load ends, all that the budget has left is that model's.
                    await asyncio.sleep(_POLL_SECONDS)
                elif plan is None and self._needs_plan(newcomer, model):
                    staying = [each for each in self.holders() if not _may_evict(newcomer, each)]
                    plan = await self.plan(model, staying)
                elif not self._in_the_way(newcomer, model, plan):
                    break
                elif not checked:
                    await self.check_load(model, planned=plan is not None)
                    checked = True
                elif victim := await self._next_victim(newcomer, model, plan):
                    await self._evict(victim, newcomer)
            left = self._left_beside(self.holders())
            if plan is not None and left is not None and plan.used_bytes > left:
                plan = _claim(plan, model)
            newcomer.slot, newcomer.placement = model.task, plan
            self.share_spare_memory()
            return left

    def note_load(self, holder: Supervisor, seconds: float) -> None:
        self._evicted.pop(holder.name, None)
        holder.slice_ends = time.monotonic() + max(self._settings.slice_seconds, seconds)
        self.share_spare_memory()

    def note_failure(self, holder: Supervisor, model: OpenModel, error: ForedraftError) -> None:
        holder.slice_ends = 0.0
        if holder.name in self._evicted:
            until = time.monotonic() + self._settings.longest_backoff_seconds
            self._wasted[holder.name] = (model.files, model.given), str(error), until

    def give_back(self, failed: Supervisor) -> None:
        self.share_spare_memory()
        for other, model in self._evicted.pop(failed.name, {}).items():
            other.bring_back(model)

    async def plan(self, model: OpenModel, beside: Sequence[Supervisor]) -> Placement:
        """Where the model would go if only these stayed loaded. Raises if it cannot fit."""
        staying = [each for each in beside if each.placement]
        freed = [each.placement for each in self.holders() if each not in staying]
        left = self._left_beside(staying)
        try:
            spec = replace(model.spec, memory_limit=left)
            plan = await asyncio.to_thread(plan_model, spec, list(filter(None, freed)))
            if left is not None and plan.used_bytes > left:
                raise ModelLoadError(
                    f"Model '{model.name}' needs {plan.used_bytes >> 20} MB, and "
                    f"--memory-budget-mb leaves it {left >> 20} MB."
                )
        except ModelLoadError as error:
            if not staying or "memory" not in str(error):
                raise
            raise ModelLoadError(f"{error} {_why_they_stay(staying)}") from None
        return plan

    def share_spare_memory(self) -> None:
        """Saved conversations get what the plans leave of the budget, and give it back."""
        holders = self.holders()
        if (left := self._left_beside(holders)) is not None:
            sharing = [each for each in holders if each.slot == "generate"]
            for each in sharing:
                each.limit_cache(left // len(sharing))

    async def _evict(self, victim: Supervisor, newcomer: Supervisor) -> None:
        if victim.model is not None:
            _log.info("Unloading %s to make room for %s", victim.name, newcomer.name)
            victim.totals.evictions += 1
            self._evicted.setdefault(newcomer.name, {})[victim] = victim.model
            await asyncio.shield(victim.make_way())

    def _left_beside(self, holders: Sequence[Supervisor]) -> int | None:
        return self._budget and max(0, self._budget - sum(each.memory_bytes for each in holders))

    def _needs_plan(self, newcomer: Supervisor, model: OpenModel, restarts: bool = False) -> bool:
        """A plan takes a process of its own, so a model that is alone fits itself as it loads."""
        if self._budget is not None:
            return True
        # An RPC server takes one client at a time, and a loaded model may be that client.
        if restarts or model.recipe.recipe_options.rpc_servers or not self._settings.has_own_engine:
            return False
        return any(e.placement and _may_evict(newcomer, e) for e in self.holders(but=newcomer.name))

    def _in_the_way(
        self, newcomer: Supervisor, model: OpenModel, plan: Placement | None
    ) -> list[Supervisor]:
        """Those of which one must go next. Raises if none of them may."""
        holders, claim = self.holders(), plan and _claim(plan, model)
        left = self._left_beside(holders)
        if len(rivals := [each for each in holders if each.slot == model.task]) >= self._limit:
            limit = "--max-loaded-models"
        elif claim and left is not None and claim.used_bytes > left:
            rivals, limit = holders, "--memory-budget-mb"
        else:
            rivals, limit = _crowding(newcomer, model, claim, holders) if claim else [], "memory"
        movable = [each for each in rivals if _may_evict(newcomer, each)]
        if rivals and not movable:
            raise _refusal(newcomer.name, rivals, limit)
        if movable:
            names = " or ".join(each.name for each in movable)
            newcomer.reason = f"Waiting for {names} to make room ({limit})."
        return movable

    def _long_idle(self, supervisor: Supervisor) -> bool:
        return time.time() - supervisor.last_used > self._settings.slice_seconds

    async def _next_victim(
        self, newcomer: Supervisor, model: OpenModel, plan: Placement | None
    ) -> Supervisor | None:
        """The least recently used idle model, or a busy one whose running requests have ended.

        One busy model at a time holds its new requests back. If a long reply keeps it running,
        another is tried, and each round waits twice as long. None if room came free.
        """
        deadline = time.monotonic() + self._settings.load_seconds
        wait, until = self._settings.slice_seconds, 0.0
        draining: Supervisor | None = None
        victim: Supervisor | None = None
        tried: set[Supervisor] = set()
        try:
            while holders := self._in_the_way(newcomer, model, plan):
                now = time.monotonic()
                free = [e for e in holders if e.idle or (e is draining and e.drained)]
                if any(e.slice_ends > now and not e.idle for e in holders):
                    # A model that has just come may soon be idle, and one in use should stay.
                    free = [e for e in free if e.slice_ends > now or self._long_idle(e)]
                    until = max(until, now + _POLL_SECONDS)
                if free:
                    victim = min(free, key=lambda each: (each.served, each.last_used))
                    return victim
                if now > deadline:
                    raise ModelLoadError(
                        f"The models that must make room for '{newcomer.name}' stayed busy for "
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


def _may_evict(newcomer: Supervisor, holder: Supervisor) -> bool:
    return not holder.pinned and (newcomer.protected or not holder.protected)


def _claim(plan: Placement, model: OpenModel) -> Placement:
    """The part of a plan for which other models are unloaded."""
    if model.recipe.recipe_options.ctx_size or plan.context_size <= _CLAIMED_CONTEXT:
        return plan
    share = _CLAIMED_CONTEXT / plan.context_size
    devices = (replace(use, cache_bytes=int(share * use.cache_bytes)) for use in plan.devices)
    return replace(plan, devices=tuple(devices))


def _crowding(
    newcomer: Supervisor, model: OpenModel, claim: Placement, holders: Sequence[Supervisor]
) -> list[Supervisor]:
    """Those on the first device that has too little free. The plan counts their memory as free."""
    for use in claim.devices:
        rivals = [e for e in holders if _may_evict(newcomer, e) and _bytes_on(use, e.placement)]
        margin = HOST_MARGIN
        if use.kind != "cpu":
            margin = GPU_MARGIN
            # An embedding model makes do with the CPU, and models named together share the GPU.
            rivals = [e for e in rivals if model.task == "generate"]
            rivals = [e for e in rivals if not (newcomer.served and e.served)]
        taken = _bytes_on(use, claim) + sum(_bytes_on(use, each.placement) for each in rivals)
        if rivals and taken + margin > use.free_bytes:
            return rivals
    return []


def _bytes_on(device: DeviceUse, placement: Placement | None) -> int:
    return sum(
        use.used_bytes
        for use in (placement.devices if placement else ())
        if use.name == device.name or (device.kind == "cpu" and use.shares_host_memory)
    )


def _why_they_stay(holders: Sequence[Supervisor]) -> str:
    return " ".join(
        f"'{each.name}' is pinned."
        if each.pinned
        else f"Only an admin key may unload '{each.name}'."
        for each in holders
    )


def _refusal(name: str, holders: Sequence[Supervisor], limit: str) -> ForedraftError:
    kind = ModelLoadError if all(each.pinned for each in holders) else ForbiddenError
    return kind(
        f"Model '{name}' is not loaded, and there is no room for it. {_why_they_stay(holders)} "
        f"Use a loaded model, or have the server's {limit} raised."
    )
