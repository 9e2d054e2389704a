"""The segmented LRU, in memory and among files: a flood of one-off requests cannot push out what
has been used twice."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from foredraft.contracts.cache_folder import CacheFile

_Key = TypeVar("_Key", bound=Hashable)
_PROTECTED_SHARE = 0.7
# A file's time is that of its last use, in whole microseconds, and this much more if it is
# protected. So every process finds the same order. A file system with coarser times goes by age.
_PROTECTED_NS = 500


def file_time(microseconds: int, *, protected: bool) -> int:
    return microseconds * 1000 + _PROTECTED_NS * protected


def is_protected(mtime_ns: int) -> bool:
    return mtime_ns % 1000 == _PROTECTED_NS


def eviction_order(files: list[CacheFile], budget: int) -> list[CacheFile]:
    protected, probation, room = [], [], _PROTECTED_SHARE * budget
    for file in sorted(files, key=lambda file: -file.mtime_ns):
        if is_protected(file.mtime_ns) and (room := room - file.size) >= 0:
            protected.append(file)
        else:
            probation.append(file)
    return [*protected, *probation][::-1]


class SegmentedLru(Generic[_Key]):
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        # Sizes, the least recently used first.
        self._probation: OrderedDict[_Key, int] = OrderedDict()
        self._protected: OrderedDict[_Key, int] = OrderedDict()
        self._protected_bytes = 0

    def __iter__(self) -> Iterator[_Key]:
        """In the order of eviction."""
        return iter([*self._probation, *self._protected])

    def add(self, key: _Key, size: int, *, oldest: bool = False) -> None:
        self.discard(key)
        self._probation[key] = size
        self._probation.move_to_end(key, last=not oldest)
        self.used += size

    def discard(self, key: _Key) -> None:
        protected = self._protected.pop(key, 0)
        self._protected_bytes -= protected
        self.used -= protected + self._probation.pop(key, 0)

    def touch(self, key: _Key, *, protect: bool) -> None:
        if key in self._protected:
            self._protected.move_to_end(key)
        elif key in self._probation and not protect:
            self._probation.move_to_end(key)
        elif key in self._probation:
            self._protected[key] = self._probation.pop(key)
            self._protected_bytes += self._protected[key]

    def evict(self) -> Iterator[_Key]:
        """Takes out what is over the budget."""
        while self._protected_bytes > _PROTECTED_SHARE * self.budget:
            key, size = self._protected.popitem(last=False)
            self._probation[key] = size
            self._protected_bytes -= size
        while self.used > self.budget:
            key, size = self._probation.popitem(last=False)
            self.used -= size
            yield key
