"""What this process may use, and limits that it sets on itself."""

import contextlib
import ctypes
import os
import signal
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By cgroup version: the files that hold a quota and its period.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
# Windows' JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits: LimitFlags, and ProcessMemoryLimit.
_JOB_LIMITS = struct.Struct("<16xI92xQ24x")
_JOB_EXTENDED_LIMITS, _JOB_LIMIT_PROCESS_MEMORY = 9, 0x100


def cgroup_folders(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's group and of each above it, which all limit it.

    A container does not show the groups above its own, so some of the folders may not exist.
    """
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        # Version 2 names no controllers.
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            root = _CGROUPS / controller if controllers else _CGROUPS
            yield from ((1 if controllers else 2, root / each) for each in (own, *own.parents))


def usable_cores() -> int:
    """Logical cores, within the affinity mask and the quotas of a container or a service."""
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    for version, folder in cgroup_folders("cpu"):
        # No quota is "max" in version 2, and -1 in version 1.
        with contextlib.suppress(OSError, ValueError):
            texts = [(folder / name).read_text() for name in _QUOTA_FILES[version]]
            quota, period = map(int, " ".join(texts).split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def limit_memory(size: int) -> bool:
    """Makes this process's allocations fail past `size` bytes. False where the system refuses.

    macOS refuses. Linux counts address space, and Windows committed memory.
    """
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = _JOB_LIMITS.pack(_JOB_LIMIT_PROCESS_MEMORY, size)
        return bool(
            kernel.SetInformationJobObject(job, _JOB_EXTENDED_LIMITS, limits, len(limits))
            and kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))
        )
    else:
        import resource

        try:
            resource.setrlimit(resource.RLIMIT_AS, (size, size))
        except (ValueError, OSError):
            return False
        return True


@contextlib.contextmanager
def processor_time_limit(seconds: float) -> Iterator[None]:
    """Ends this process if the block takes longer, even inside one long call into C.

    Windows has no timer of processor time, so there it counts the clock's.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform == "win32":
            import faulthandler

            faulthandler.dump_traceback_later(seconds, exit=True)
            undo.callback(faulthandler.cancel_dump_traceback_later)
        else:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            undo.callback(signal.setitimer, signal.ITIMER_PROF, 0)
        yield


def ran_out_of_time(returncode: int) -> bool:
    """Whether `processor_time_limit` ended the process that has this `Popen.returncode`."""
    if sys.platform == "win32":
        return returncode == 1
    else:
        return returncode == -signal.SIGPROF
