"""Trades the context against what stays on the devices and in memory."""

from dataclasses import dataclass, replace

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.breakdown import Usage
from foredraft.loading.fit.budget import GIBIBYTE, HOST_MARGIN, Footprint
from foredraft.loading.fit.layout import Layout
from foredraft.loading.fit.offload import Offloader, Slack, last_fitting

# llama.cpp rounds a context up to a multiple of this.
_CONTEXT_STEP = 256
# Less than this is of little use, and is the last resort.
SHORT_CONTEXT = 4096


class NoRoomError(ModelLoadError):
    """There is too little memory."""


@dataclass(frozen=True)
class ContextGoal:
    wanted: int
    # Weights leave the devices to make room for this much, and no more.
    needed: int
    # Weights are paged in from the file sooner than let the context fall below this.
    least_resident: int
    # The recipe's ctx_size, which is all or nothing.
    fixed: bool = False


@dataclass(frozen=True)
class Fit:
    layout: Layout
    context_size: int
    footprint: Footprint
    paged: bool


def fit(name: str, offloader: Offloader, goal: ContextGoal, *, may_page: bool) -> Fit:
    """What the recipe sets is kept, and the rest is fitted. Raises `NoRoomError`."""
    search = _Search(name, offloader, goal)
    budget = offloader.budget
    step, context = search.on_devices()
    # What the recipe fixes may have taken a margin, and then nothing more is taken.
    overdrawn = min(0, budget.device_slack(offloader.arrange(step, context)[1]))
    resident = search.longest(step, context, budget.host_slack)
    if may_page and (resident or 0) < min(context, goal.least_resident):

        def paged_slack(footprint: Footprint) -> int:
            return min(budget.paged_slack(footprint), budget.device_slack(footprint) - overdrawn)

        # Only memory that a device shares with the host can be freed by offloading less.
        paged_step: int | None = step
        if any(device.shared_bytes for device in offloader.config.devices):
            paged_step = offloader.first_step(context, paged_slack)
        paged_step = offloader.last_step if paged_step is None else paged_step
        if (paged := search.longest(paged_step, context, paged_slack) or 0) > (resident or 0):
            return search.result(paged_step, paged, paged=True)
    if resident is None:
        raise search.too_little_host_memory(step, paged=may_page)
    if resident == context:
        resident = search.longest(step, goal.wanted, budget.modest_slack, context) or context
    return search.result(step, resident, paged=False)


class _Search:
    def __init__(self, name: str, offloader: Offloader, goal: ContextGoal) -> None:
        self._name, self._offloader, self._goal = name, offloader, goal
        self._shortest = goal.wanted if goal.fixed else min(goal.wanted, _CONTEXT_STEP)

    def result(self, step: int, context: int, *, paged: bool) -> Fit:
        layout, footprint = self._offloader.arrange(step, context)
        return Fit(layout, context, footprint, paged)

    def longest(self, step: int, most: int, slack: Slack, least: int | None = None) -> int | None:
        least = least or self._shortest

        def context(steps: int) -> int:
            return min(max(steps * _CONTEXT_STEP, least), most)

        found = last_fitting(
            least // _CONTEXT_STEP,
            -(-most // _CONTEXT_STEP),
            lambda steps: slack(self._offloader.arrange(step, context(steps))[1]),
        )
        return None if found is None else context(found)

    def on_devices(self) -> tuple[int, int]:
        """The first step that holds the needed context, or else the most that the last holds."""
        offloader, needed = self._offloader, self._goal.needed
        budget, last = offloader.budget, offloader.last_step
        if (step := offloader.first_step(needed, budget.device_slack)) is not None:
            return step, needed
        # Only what the recipe fixes can keep so much on a device. It may use the margin too.
        short = max(self._shortest, min(needed, SHORT_CONTEXT))
        if context := self.longest(last, needed, budget.device_slack, short):
            return last, context
        if context := self.longest(last, short, replace(budget, margin=0).device_slack):
            return last, context
        footprint = offloader.arrange(last, self._shortest)[1]
        used = {d: footprint.get(d.name, Usage()).total for d in budget.devices}
        device = max(used, key=lambda device: used[device] - device.free_bytes)
        fixes = ["let gpu_layers, cpu_moe_layers and tensor_split be fitted"]
        raise self._too_little(f"memory on {device.name}", used[device], device.free_bytes, fixes)

    def too_little_host_memory(self, step: int, *, paged: bool) -> ModelLoadError:
        budget, footprint = self._offloader.budget, self._offloader.arrange(step, self._shortest)[1]
        if (slack := budget.limit_slack(footprint)) < 0:
            return NoRoomError(
                f"With a context of {self._shortest} tokens {self._name} needs "
                f"{(budget.limit - slack) >> 20} MB, and --memory-budget-mb leaves it "
                f"{budget.limit >> 20} MB."
            )
        if paged:
            needed = budget.host_free - budget.paged_slack(footprint)
            return self._too_little("memory", needed, budget.host_free, [])
        fixes = ["let the weights be paged in, which mlock, mmap: false and ulimit -v prevent"]
        needed = budget.host_bytes(footprint) + HOST_MARGIN
        return self._too_little("memory", needed, budget.host_free, fixes)

    def _too_little(self, what: str, needed: int, free: int, fixes: list[str]) -> ModelLoadError:
        shorter = ["lower ctx_size"] if self._shortest > _CONTEXT_STEP else []
        fixes = ["Free some memory", "use a smaller quantization", *shorter, *fixes]
        return NoRoomError(
            f"Too little {what} for {self._name}: with a context of {self._shortest} tokens it "
            f"needs {needed / GIBIBYTE:.1f} GiB, and {max(0, free) / GIBIBYTE:.1f} GiB is free. "
            f"{', or '.join(fixes)}."
        )
