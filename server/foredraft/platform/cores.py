"""Counts the cores that other programs leave free while this process computes."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

# Long beside the system's accounting tick of 10 to 16 ms.
_WINDOW_SECONDS = 0.5
# A busy program that shares a core with one of our threads gets only half of it.
_TAKEN_SHARE = 0.4


class CpuTimes(NamedTuple):
    wall: float
    # Processor seconds of other programs, on the cores that this process may use.
    others: float
    cores: int

    def taken_since(self, before: "CpuTimes") -> float:
        """How many cores other programs have kept busy, on average."""
        return (self.others - before.others) / max(self.wall - before.wall, 1e-3)

    def free_since(self, before: "CpuTimes") -> int:
        return max(1, int(self.cores - self.taken_since(before) + _TAKEN_SHARE))


def cpu_times() -> CpuTimes:
    """Where the system tells them apart, programs of low priority count only if this is one."""
    cores = psutil.cpu_times(percpu=True)
    lowered = 0.0
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        cores = [each for index, each in enumerate(cores) if index in allowed] or cores
        lowered = sum(each.nice for each in cores) if os.nice(0) > 0 else 0
    busy = lowered + sum(each.user + each.system for each in cores)
    return CpuTimes(time.monotonic(), busy - time.process_time(), len(cores))


class FreeCores:
    """Threads wait for one another many times in a pass, so one that shares its core stalls all.

    A pause can only raise the count: an agent's tools keep the machine busy just then, and work
    that comes in short bursts is never measured by itself.
    """

    def __init__(self) -> None:
        self._since = cpu_times()
        self.count = self._since.cores
        self._last_used = self._since.wall

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Wraps a piece of work. `count` may change when that begins, and when it ends."""
        if time.monotonic() - self._last_used > _WINDOW_SECONDS:
            now = cpu_times()
            self.count, self._since = max(self.count, now.free_since(self._since)), now
        yield
        self._last_used = time.monotonic()
        if self._last_used - self._since.wall >= _WINDOW_SECONDS:
            now = cpu_times()
            self.count, self._since = now.free_since(self._since), now
