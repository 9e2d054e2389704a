"""How a model is doing, for the API, the UI and the gauges."""

import logging
from dataclasses import dataclass, replace
from typing import Literal

from foredraft.contracts.model import EngineInfo, SchedulerStats
from foredraft.contracts.recipe import Recipe, Task
from foredraft.platform import processes

_log = logging.getLogger("foredraft.pool")

ModelState = Literal["unloaded", "loading", "ready", "unloading", "restarting", "failed"]


@dataclass(frozen=True)
class ModelStatus:
    name: str
    state: ModelState = "unloaded"
    # Why it failed, why it is restarting, or what its load is waiting for.
    reason: str | None = None
    # The settings in force, which may differ from those saved since.
    recipe: Recipe | None = None
    # Known while a process serves the model.
    info: EngineInfo | None = None
    pid: int | None = None
    load: SchedulerStats = SchedulerStats()  # noqa: RUF009
    # Requests running or waiting, those that wait for the load included.
    requests: int = 0
    restarts: int = 0
    # These three are in seconds since the epoch.
    last_used: float | None = None
    failed_at: float | None = None
    # When it is unloaded if no request comes.
    expires_at: float | None = None
    task: Task | None = None
    # What its plan takes, on all devices together.
    memory_bytes: int = 0

    @property
    def resident_bytes(self) -> int:
        return processes.resident_bytes(self.pid) if self.pid else 0

    @property
    def running(self) -> int:
        return self.load.running if self.requests else 0

    @property
    def waiting(self) -> int:
        return max(0, self.requests - self.running)

    def only_of(self, requests: set[str]) -> "ModelStatus":
        """As if no other request had been sent. It is what a key that is no admin's may see."""
        progress = tuple(each for each in self.load.progress if each.request_id in requests)
        running = len({each.request_id for each in progress})
        load = SchedulerStats(running=running, cost_curve=self.load.cost_curve, progress=progress)
        return replace(self, load=load, requests=len(requests), last_used=None, expires_at=None)


def announce(status: ModelStatus, seconds: float) -> None:
    """Logs what a load settled on."""
    assert status.info is not None
    info = status.info
    _log.info(
        "Loaded %s in %.1f s: context %d, device %s, threads %d, kernels %s, drafters %s%s",
        status.name, seconds, info.context_size, info.device, info.threads, info.kernels,
        "+".join(info.drafters) or "none",
        f", tool format {info.tool_format}" if info.tool_format else "",
    )  # fmt: skip
    for sentence in info.degraded:
        _log.warning("%s: %s", status.name, sentence)
