"""How a model is doing, for the API, the UI and the gauges."""

from dataclasses import dataclass
from typing import Literal

from foredraft.contracts.model import EngineInfo, EngineLoad
from foredraft.contracts.recipe import Recipe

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
    load: EngineLoad = EngineLoad()  # noqa: RUF009
    # Requests running or waiting, those that wait for the load included.
    requests: int = 0
    restarts: int = 0
    # Seconds since the epoch.
    last_used: float | None = None

    @property
    def running(self) -> int:
        return self.load.running if self.requests else 0

    @property
    def waiting(self) -> int:
        return max(0, self.requests - self.running)
