"""The GGUFs in any folder, and which of them go with a model there."""

import os
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from foredraft.catalog.checkpoint import (
    HEAD_NAMES,
    PROJECTOR,
    closest_companion,
    companion_kind,
    is_gguf,
    model_words,
)
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.contracts.gguf_header import parts


def is_whole(path: Path) -> bool:
    # Unlike Path.is_file, this does not raise for a name that is too long.
    return all(os.path.isfile(part) for part in parts(str(path)))  # noqa: PTH113


def find_ggufs(folder: Path, depth: int = 6) -> list[Path]:
    """Through links too, but in no folder twice."""
    found, seen = [], set()
    for root, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in seen:
            folders.clear()
            continue
        seen.add(real)
        is_last = len(Path(root).parts) - len(folder.parts) >= depth
        folders[:] = [] if is_last else sorted(name for name in folders if name[0] != ".")
        found += [Path(root, name) for name in sorted(files) if is_gguf(name) and name[0] != "."]
    return list(filter(os.path.isfile, found))


def companion_beside(model: Path, kinds: Sequence[str]) -> Path | None:
    """One that is named for the model, or for no model in a folder that holds no other."""
    try:
        # Not every file system marks a folder that has changed.
        version = model.parent.stat().st_mtime_ns, int(time.monotonic())
    except OSError:
        return None
    companions, model_count = _companions_in(model.parent, version)
    own = model_words(model.name)
    for kind in kinds:
        names = [
            name
            for name, words in companions.items()
            if kind in _kinds_in(name) and (words <= own if words else model_count == 1)
        ]
        if name := closest_companion(model.name, kind, names):
            return model.with_name(name)
    return None


@lru_cache(maxsize=64)
def _companions_in(folder: Path, _version: object) -> tuple[dict[str, frozenset[str]], int]:
    """Its projectors and heads, and how many models it holds apart from their quantizations."""
    companions, models = {}, set()
    for path in find_ggufs(folder, depth=0):
        if _kinds_in(path.name) and facts_of(path, brief=True).kind in ("projector", "head"):
            companions[path.name] = model_words(path.name)
        elif not companion_kind(path.name):
            models.add(model_words(path.name))
    return companions, len(models)


def _kinds_in(name: str) -> set[str]:
    words = {PROJECTOR: PROJECTOR, **HEAD_NAMES}
    return {kind for word, kind in words.items() if word in name.lower()}
