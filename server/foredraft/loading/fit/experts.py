"""Divides a GPU's memory among resident experts, a wider micro-batch and a cache of experts.

Each micro-batch of a prompt uploads the CPU's experts, so a wider one reads prompts faster. Its
buffers push more experts to the CPU, which slows replies. A cache holds the experts that were used
last in place of whole layers, but needs all of them in the host's memory too.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from foredraft.llama.breakdown import HOST, Usage
from foredraft.llama.context_settings import ContextSettings
from foredraft.loading.fit.budget import Budget, Footprint
from foredraft.loading.fit.layout import Layout, Tensors
from foredraft.loading.fit.offload import OffloadConfig
from foredraft.loading.fit.search import ContextGoal, Fit, NoRoomError
from foredraft.loading.fit.task_cost import Arrangement, TaskCost

# A new request waits for the micro-batch that is running, which at 4,096 rows takes seconds.
_UBATCH_ROWS = (1024, 2048, 4096)


@dataclass(frozen=True)
class CachedFit:
    found: Fit
    settings: ContextSettings
    # The share of a reply's time that the cache must save, to make up for slower prompts.
    least_gain: float


@dataclass(frozen=True)
class ExpertFitter:
    tensors: Tensors
    config: OffloadConfig
    budget: Budget
    goal: ContextGoal
    cost: TaskCost
    # The footprint of a layout, with these settings at this context.
    measure: Callable[[ContextSettings, Layout, int], Footprint]
    fit: Callable[[ContextSettings], Fit]

    def widen(
        self, first: Fit, settings: ContextSettings, most_rows: int | None, *, may_cache: bool
    ) -> tuple[Fit, ContextSettings]:
        """The best micro-batch that takes no layer off the GPU, and none of the needed context."""
        context = min(first.context_size, self.goal.needed)
        widths = {min(rows, most_rows or rows, context) for rows in _UBATCH_ROWS}
        options = [settings] + [
            replace(settings, ubatch_rows=rows, batch_rows=max(rows, settings.batch_rows))
            for rows in sorted(widths)
            if rows > settings.ubatch_rows
        ]
        # What a longer context takes is not there for a cache.
        grown = self._room(self.measure(settings, first.layout, context))
        grown -= self._room(first.footprint)

        def seconds(option: ContextSettings) -> float:
            room = self._room(self.measure(option, first.layout, context))
            host = self._host_bytes(first.layout)
            if self.config.cpu_moe_layers is None:
                host, room = max(1, host - room), 0
            plain = Arrangement(option.ubatch_rows, host, option.expert_cache_bytes)
            cached = self._cached(plain, max(0, room - grown)) if may_cache else ()
            return min(map(self.cost.seconds, (plain, *cached)))

        overdrawn = min(0, self.budget.device_slack(first.footprint))
        for option in sorted(options, key=seconds):
            if option is settings:
                break
            with suppress(NoRoomError):
                found = self.fit(option)
                if (
                    found.layout.gpu_layers >= first.layout.gpu_layers
                    and found.context_size >= context
                    and found.paged <= first.paged
                    and self.budget.device_slack(found.footprint) >= overdrawn
                ):
                    return found, option
        return first, settings

    def add_cache(self, found: Fit, settings: ContextSettings) -> CachedFit | None:
        """At the same context, where a cache is likely to pay."""
        cost, plain = self.cost, Arrangement(settings.ubatch_rows, self._host_bytes(found.layout))
        options = self._cached(plain, max(0, self._room(found.footprint)))
        for option in sorted(options, key=cost.seconds):
            if cost.seconds(option) >= cost.seconds(plain):
                break
            if placed := self._place_cache(found, settings, option.host_bytes):
                loss = cost.prompt_seconds(option) - cost.prompt_seconds(plain)
                return CachedFit(*placed, loss / cost.reply_seconds(plain))
        return None

    def _cached(self, plain: Arrangement, room: int) -> Iterator[Arrangement]:
        """Each way to give a cache the room, and the place of some resident experts."""
        hosts = {plain.host_bytes}
        if self.config.cpu_moe_layers is None:
            hosts |= {min(times * plain.host_bytes, self._most_host_bytes) for times in (2, 4)}
        for host in hosts:
            if (size := room + host - plain.host_bytes) > 0 and host >= plain.host_bytes:
                yield Arrangement(plain.ubatch_rows, host, size)

    def _place_cache(
        self, found: Fit, settings: ContextSettings, host_bytes: int
    ) -> tuple[Fit, ContextSettings] | None:
        context, budget, layout = found.context_size, self.budget, found.layout
        if self._host_bytes(layout) < host_bytes:
            spills = (replace(layout, cpu_moe_layers=n + 1) for n in self.tensors.moe_layers)
            layout = next(each for each in spills if self._host_bytes(each) >= host_bytes)
        if len(layout.devices) > 1 and host_bytes >= self._most_host_bytes:
            # llama.cpp divides a cache as it does the layers.
            rooms = tuple(float(budget.room(device)) for device in layout.devices)
            layout = replace(layout, shares=layout.shares if self.config.shares else rooms)
        size = min(self._room(self.measure(settings, layout, context)), self._host_bytes(layout))
        # The first try shows how llama.cpp divides it among the devices, and what its graph adds.
        # It rounds to whole slots, so the second may miss narrowly, and the third aims 1% lower.
        for earlier in range(3):
            if size < self._host_bytes(layout) * self.cost.experts_used:
                break
            cached = replace(settings, expert_cache_bytes=size >> 20 << 20)
            footprint = self.measure(cached, layout, context)
            if budget.device_slack(footprint) >= 0:
                # The host can do without it, so it leaves at least as much as it takes there.
                taken = footprint[HOST].total - found.footprint[HOST].total
                fits = budget.host_slack(footprint) >= taken
                return (Fit(layout, context, footprint, False), cached) if fits else None
            size = int(size * (min(self._affordable_shares(footprint)) - earlier / 100))
        return None

    def _affordable_shares(self, footprint: Footprint) -> Iterator[float]:
        """Of its part of the cache, for each device."""
        for device in self.budget.devices:
            use = footprint.get(device.name, Usage())
            slack = self.budget.room(device) - use.total
            yield 1 + slack / use.expert_cache if use.expert_cache else float(slack >= 0)

    def _room(self, footprint: Footprint) -> int:
        used = (footprint.get(device.name, Usage()).total for device in self.config.devices)
        return sum(map(self.budget.room, self.config.devices)) - sum(used)

    def _host_bytes(self, layout: Layout) -> int:
        return sum(layer[HOST] for layer in self.tensors.experts(layout))

    @property
    def _most_host_bytes(self) -> int:
        """An MTP layer's experts stay: its context has no cache, and it runs for every draft."""
        layers, devices = self.tensors.layers, self.config.devices[:1]
        own = Layout(devices, layers, (1,), self.tensors.main_layers, self.config.overrides)
        return self._host_bytes(own)
