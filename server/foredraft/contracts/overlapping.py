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
