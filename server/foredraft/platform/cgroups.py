"""Linux's control groups, of version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
