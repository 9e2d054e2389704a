"""How far a fetch has come."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Stage = Literal["download", "convert", "quantize"]


@dataclass(frozen=True)
class Progress:
    """Counts bytes, or tensors while quantizing. A total of 0 means that it is not known."""

    stage: Stage
    name: str
    done: int
    total: int


OnProgress = Callable[[Progress], None]
