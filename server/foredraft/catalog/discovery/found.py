"""A model as its owner keeps it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foredraft.catalog.recipe_reader import Source


@dataclass(frozen=True)
class Found:
    source: Source
    name: str
    # None while it is not on disk.
    path: Path | None
    # Absent: the path.
    checkpoint: str | None = None
    aliases: tuple[str, ...] = ()
    projector: Path | None = None
    # Its recipe's other keys.
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # The warnings about settings that would have changed the answer.
    dropped: tuple[str, ...] = ()
