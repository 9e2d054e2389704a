"""What an engine may offer beyond `ModelEngine`, to keep slow work away from its device."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from foredraft.contracts.events import Event
from foredraft.contracts.requests import GenerationRequest


@runtime_checkable
class OverlappingEngine(Protocol):
    def stream_to(self, sink: Callable[[list[Event]], None]) -> None:
        """From now on events go to `sink` while a pass is under way, and `step` returns none."""

    def needs_preparing(self, request: GenerationRequest) -> bool:
        """Whether `submit` would be slow without `prepare`."""

    def prepare(self, request: GenerationRequest) -> None:
        """Does the slow part of `submit`, and raises as that would. Any thread may call it."""

    def limit_step_seconds(self, seconds: float) -> None:
        """Asks that prompts be cut into chunks that take no longer."""

    def work_while_idle(self) -> bool:
        """A short piece of what can wait for a pause. Returns whether more is left."""

    def close(self) -> None:
        """Saves what should outlast the process. Call nothing afterwards."""
