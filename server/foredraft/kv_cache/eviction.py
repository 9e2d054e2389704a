"""A byte budget, kept by a segmented LRU: a flood of one-off requests cannot push out what has
been used twice."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_PROTECTED_SHARE = 0.7


class SegmentedLru(Generic[_Key]):
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        # Sizes, the least recently used first.
        self._probation: OrderedDict[_Key, int] = OrderedDict()
        self._protected: OrderedDict[_Key, int] = OrderedDict()
        self._protected_bytes = 0

    def add(self, key: _Key, size: int) -> None:
        self.discard(key)
        self._probation[key] = size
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
