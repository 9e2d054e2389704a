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
# A probe is slow beside a program that does not give way, so it takes under a tenth of the time.
# One can also fail by chance, while a woken thread waits to be moved to a core of its own.
_PROBE_SECONDS, _SECONDS_BETWEEN_PROBES = 0.2, 2.0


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

    Pauses are not measured: an agent's tools keep the machine busy just then. A lowered count could
    confirm itself for good, since programs of low priority fill the cores that it leaves, and short
    bursts of work measure nothing. So now and then a probe takes all the cores again.
    """

    def __init__(self) -> None:
        self._since = cpu_times()
        self.count = self._since.cores
        self._last_used = self._probe_from = self._since.wall

    @contextmanager
    def in_use(self, wanted: int) -> Iterator[int]:
        """Wraps a piece of work that is best on `wanted` threads. Yields the most it may use."""
        if time.monotonic() - self._last_used > _WINDOW_SECONDS:
            self._since = cpu_times()
        probes = self.count < wanted and self._since.wall >= self._probe_from
        yield self._since.cores if probes else self.count
        self._last_used = time.monotonic()
        if self._last_used - self._since.wall >= (_PROBE_SECONDS if probes else _WINDOW_SECONDS):
            now = cpu_times()
            free, self._since = now.free_since(self._since), now
            if probes or self.count >= wanted:
                self._probe_from = now.wall + _SECONDS_BETWEEN_PROBES
            # In a probe that fails, other programs get less than they want.
            if not probes or free >= wanted:
                self.count = free
