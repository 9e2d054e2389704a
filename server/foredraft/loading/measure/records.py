"""Measurements of a model on this machine, remembered between loads."""

import contextlib
import hashlib
import logging
import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Generic, Literal, TypeVar

import psutil
from pydantic import TypeAdapter

from foredraft.platform.atomic import write_atomically
from foredraft.platform.cores import cpu_times
from foredraft.platform.limits import usable_cores

_log = logging.getLogger("foredraft.engine")


_NAME_LENGTH, _MOST_RECORDS = 24, 256
# Other programs that use more than this share of the machine disturb a timing.
_BUSY_SHARE = 0.15
# The system counts processor time in ticks, so a shorter watch tells little.
_WATCH_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Measurement:
    # Whether the machine was busy with other work.
    disturbed: bool = False
    version: Literal[1] = 1


T = TypeVar("T", bound=Measurement)


class Record(Generic[T]):
    """One file, named by all that the measurement depends on. Without a folder it stays empty."""

    def __init__(
        self, kind: type[T], folder: Path | None, model: Path, *conditions: object
    ) -> None:
        stat = model.stat()
        facts = [model.resolve(), stat.st_size, stat.st_mtime_ns, platform.node(), *conditions]
        facts += [kind.__name__, version("llama-cpp-python"), version("foredraft")]
        name = hashlib.sha256(repr(facts).encode()).hexdigest()[:_NAME_LENGTH]
        self._file = folder / f"{name}.json" if folder else None
        self._adapter = TypeAdapter(kind)

    # A torn, missing or unwritable file only means measuring again.
    def read(self, watch: "Disturbance | None" = None) -> T | None:
        """What was measured on a busy machine serves until a load's `watch` finds it idle."""
        try:
            known = self._adapter.validate_json(self._file.read_bytes()) if self._file else None
        except (OSError, ValueError):
            return None
        return None if known and known.disturbed and watch and not watch.is_likely() else known

    def measure(self, measure: Callable[[], T]) -> T:
        """Keeps the result, and whether it was disturbed."""
        watch = Disturbance()
        value = replace(measure(), disturbed=watch.happened())
        self.write(value)
        return value

    def write(self, value: T) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                write_atomically(self._file, self._adapter.dump_json(value))
                _prune(self._file.parent)


def _prune(folder: Path) -> None:
    """Each upgrade, model and setting leaves records that nothing reads again."""
    files = sorted(folder.glob(f"{'[0-9a-f]' * _NAME_LENGTH}.json"), key=os.path.getmtime)
    for file in files[:-_MOST_RECORDS]:
        file.unlink()
        _log.info("Deleted %s: the newest %d tuning records are kept.", file, _MOST_RECORDS)


class Disturbance:
    """Watches what other programs take of the machine, from its making on."""

    def __init__(self) -> None:
        self._started = cpu_times()

    def happened(self) -> bool:
        now = cpu_times()
        # One busy core of many is a small share, and still makes fewer threads look best.
        physical = min(usable_cores(), psutil.cpu_count(logical=False) or now.cores)
        is_short = now.free_since(self._started) < physical
        return is_short or now.taken_since(self._started) > _BUSY_SHARE * now.cores

    def is_likely(self) -> bool:
        """Whether a timing that began now would be disturbed. A watch that just began waits."""
        time.sleep(max(0, self._started.wall + _WATCH_SECONDS - time.monotonic()))
        return self.happened()
