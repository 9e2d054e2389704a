"""A model's prefix files, and the one thread that changes them."""

import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from foredraft.contracts.cache_folder import cache_files
from foredraft.contracts.runner import State
from foredraft.kv_cache.disk_budget import DiskBudget
from foredraft.kv_cache.eviction import file_time, is_protected
from foredraft.kv_cache.item_file import UnreadableError, file_size, name_of, read_item, write_item
from foredraft.kv_cache.prefix_index import Item, Kind, key_of

_log = logging.getLogger("foredraft.engine")

# What may wait for the writer, beyond the host's budget.
_QUEUE_BYTES = 256 << 20
_FIRST_BYTES_PER_SECOND, _SECONDS_PER_FILE = 1e9, 5e-5
# A smaller read says more of the moment than of the disk.
_WORTH_TIMING = 32 << 20


class DiskStore:
    """Only `read` may be called from another thread."""

    def __init__(self, budget: DiskBudget, identity: bytes, head_identity: bytes) -> None:
        """`identity` names all that a model's cells depend on, and `head_identity` its head's."""
        self.identity = key_of(identity, 0, b"")
        self._whole_identity = key_of(identity, 1, head_identity)
        self.budget = budget
        self._folder = budget.folder
        self._items: dict[str, Item] = {}
        self._writer = ThreadPoolExecutor(1, "disk cache")
        self._writes: deque[tuple[Item, Future[None]]] = deque()
        self._queued: dict[Item, tuple[State, ...]] = {}
        self._queued_bytes = 0
        # Those that have been used since their files' times were set, and the latest use.
        self._touched: set[Item] = set()
        self._microseconds = 0
        self._bytes_per_second = _FIRST_BYTES_PER_SECOND
        # Why the latest write failed, if it did.
        self.trouble: str | None = None

    def _identity_of(self, item: Item) -> bytes:
        return self._whole_identity if item.kind is Kind.WHOLE else self.identity

    def scan(self) -> list[Item]:
        """The items of this identity, the oldest first. Another recipe may want the others."""
        for file in sorted(cache_files(self._folder), key=lambda file: file.mtime_ns):
            with contextlib.suppress(UnreadableError):
                identity, item = read_item(file.path, with_states=False)
                if identity == self._identity_of(item):
                    item.used_ns = file.mtime_ns
                    self._items[file.name] = item
        return list(self._items.values())

    def read(self, item: Item) -> tuple[State, ...]:
        """Raises `UnreadableError`."""
        if states := self._queued.get(item):
            return states
        identity, read = read_item(self._folder / name_of(item), with_states=True)
        if (identity, read.length, read.size) != (self._identity_of(item), item.length, item.size):
            raise UnreadableError(f"{name_of(item)}: another model has written it since")
        return read.states or ()

    def read_seconds(self, items: list[Item]) -> float:
        size = sum(item.size for item in items)
        return size / self._bytes_per_second + len(items) * _SECONDS_PER_FILE

    def note_read(self, size: int, seconds: float) -> None:
        if size >= _WORTH_TIMING:
            self._bytes_per_second = (self._bytes_per_second + size / seconds) / 2

    def note_passed_over(self) -> None:
        """A disk that looked slow would otherwise never be timed again."""
        self._bytes_per_second += 0.02 * max(0, _FIRST_BYTES_PER_SECOND - self._bytes_per_second)

    @property
    def has_room(self) -> bool:
        """Whether the writer's queue has."""
        return self._queued_bytes < _QUEUE_BYTES

    @property
    def writing(self) -> bool:
        return bool(self._writes)

    def write(self, item: Item, states: tuple[State, ...]) -> None:
        # Otherwise a conversation's start could be evicted, as old, for its end.
        self.stamp()
        item.on_disk = True
        item.used_ns = item.used_ns or self._now(protected=False)
        self._items[name_of(item)] = item
        self._queued_bytes += item.size * (item not in self._queued)
        self._queued[item] = states
        self._writes.append((item, self._writer.submit(self._write, item, states)))

    def _write(self, item: Item, states: tuple[State, ...]) -> None:
        if item.on_disk:
            with self.budget.reserve(self._folder / name_of(item), file_size(item, len(states))):
                write_item(self._folder, self._identity_of(item), item, states)
                self._stamp([item])

    def lost(self, *, wait: bool = False) -> Iterator[Item]:
        """Those whose writes have failed or whose files have gone. `wait` waits for all writes."""
        while self._writes and (wait or self._writes[0][1].done()):
            item, write = self._writes.popleft()
            error = write.exception()
            if self._queued.pop(item, None):
                self._queued_bytes -= item.size
            trouble = f"Conversations are not saved to {self._folder}: {error}." if error else None
            if trouble and not self.trouble:
                _log.warning("%s", trouble)
            self.trouble = trouble
            if error and item.on_disk:
                self._forget(item)
                yield item
        while self.budget.evicted:
            if gone := self._items.get(self.budget.evicted.popleft()):
                self._forget(gone)
                yield gone

    def remove(self, item: Item) -> None:
        self._forget(item)
        self._writer.submit((self._folder / name_of(item)).unlink, missing_ok=True)

    def _forget(self, item: Item) -> None:
        item.on_disk = False
        del self._items[name_of(item)]
        self._touched.discard(item)

    def touch(self, items: Iterable[Item], *, protect: bool) -> None:
        for item in items:
            item.used_ns = self._now(protected=protect or is_protected(item.used_ns))
            if item.on_disk:
                self._touched.add(item)

    def _now(self, *, protected: bool) -> int:
        self._microseconds = max(self._microseconds + 1, time.time_ns() // 1000)
        return file_time(self._microseconds, protected=protected)

    def stamp(self) -> None:
        """Gives the files the times of their last use, by which they are evicted."""
        if self._touched:
            self._writer.submit(self._stamp, self._touched)
            self._touched = set()

    def _stamp(self, items: Iterable[Item]) -> None:
        for item in items:
            try:
                os.utime(self._folder / name_of(item), ns=(item.used_ns, item.used_ns))
            except FileNotFoundError:
                self.budget.evicted.append(name_of(item))
            except OSError:
                continue

    def close(self) -> None:
        self.stamp()
        self._writer.shutdown()
        self.budget.close()
