"""The memory that this process may still take."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from foredraft.platform.limits import cgroup_folders

# By cgroup version: the files with the limits, and the counters of what the kernel cannot reclaim.
_VERSIONS = {
    1: (("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
    2: (("memory.max", "memory.high"), ("anon", "shmem")),
}


def available_memory() -> int:
    """What the system has available, or less under a cgroup's limit or a ulimit."""
    import psutil

    rooms = [psutil.virtual_memory().available, *_cgroup_rooms()]
    if sys.platform == "linux":
        import resource

        used = psutil.Process().memory_info()
        for kind, size in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                rooms.append(limit - size)
    return max(0, int(min(rooms)))


def address_space_used() -> int:
    """What `limit_memory` counts: on Windows that is committed memory."""
    import psutil

    return int(psutil.Process().memory_info().vms)


def address_space_left() -> int | None:
    """None if it has no limit. A mapped file counts against it in full."""
    if sys.platform == "linux":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            return max(0, limit - address_space_used())
    return None


def locked_memory() -> int | None:
    """What this process has locked into memory. None where the system does not say."""
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmLck:"):
                return int(line.split()[1]) << 10
    return None


def _cgroup_rooms() -> Iterator[int]:
    for version, folder in cgroup_folders("memory"):
        limits, counters = _VERSIONS[version]
        for limit in limits:
            # "max" is no number.
            with suppress(OSError, ValueError):
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                held = sum(int(stats.get(counter, 0)) for counter in counters)
                yield int((folder / limit).read_text()) - held
