"""The prefix cache's folder: a budget, and one thread that changes the files."""

import contextlib
import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from foredraft.contracts.runner import State
from foredraft.kv_cache.eviction import SegmentedLru
from foredraft.kv_cache.item_file import UnreadableError, file_size, name_of, read_item, write_item
from foredraft.kv_cache.prefix_index import Item, Kind, key_of

_log = logging.getLogger("foredraft.engine")

# Every file counts as at least this share of the budget, since a load reads all their headers.
_MOST_FILES = 32768
_PAGE = 4096
# What may wait for the writer, beyond the host's budget; and what it leaves free on the disk.
_QUEUE_BYTES, _LEAVE_FREE = 256 << 20, 1 << 30
_FIRST_BYTES_PER_SECOND, _SECONDS_PER_FILE = 1e9, 5e-5
# A smaller read says more of the moment than of the disk.
_WORTH_TIMING = 32 << 20


class DiskStore:
    """Only `read` may be called from another thread."""

    def __init__(self, folder: Path, budget: int, identity: bytes, draft_identity: bytes) -> None:
        """`identity` names all that a model's cells depend on, and `draft_identity` its head."""
        self.identity = key_of(identity, 0, b"")
        self._whole_identity = key_of(identity, 1, draft_identity)
        self._folder = folder
        self._files: SegmentedLru[str] = SegmentedLru(budget)
        self._items: dict[str, Item] = {}
        self._writer = ThreadPoolExecutor(1, "disk cache")
        self._writes: deque[tuple[Item, Future[None]]] = deque()
        self._queued: dict[Item, tuple[State, ...]] = {}
        self._queued_bytes = 0
        self._unstarted: list[Item] = []
        self._bytes_per_second = _FIRST_BYTES_PER_SECOND
        # Why the latest write failed, if it did.
        self.trouble: str | None = None

    @property
    def budget(self) -> int:
        return self._files.budget

    def _identity_of(self, item: Item) -> bytes:
        return self._whole_identity if item.kind is Kind.WHOLE else self.identity

    def _charge(self, size: int) -> int:
        return max(-(-size // _PAGE) * _PAGE, self.budget // _MOST_FILES, 1)

    def scan(self) -> list[Item]:
        """This model's items, the oldest first. Other files count against the budget until they
        are the oldest, since another recipe of the same GGUF may want them."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    if not entry.is_dir():
                        found.append((status.st_mtime_ns, entry.name, status.st_size))
        for _, name, size in sorted(found):
            self._files.add(name, self._charge(size))
            with contextlib.suppress(UnreadableError):
                identity, item = read_item(self._folder / name, with_states=False)
                if identity == self._identity_of(item):
                    self._items[name] = item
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
        """The file is written by `start_writes`, once `evict` has made room for it."""
        item.on_disk = True
        self._items[name_of(item)] = item
        self._files.add(name_of(item), self._charge(file_size(item, len(states))))
        self._queued[item] = states
        self._queued_bytes += item.size
        self._unstarted.append(item)

    def _dequeue(self, item: Item) -> None:
        if self._queued.pop(item, None):
            self._queued_bytes -= item.size

    def start_writes(self) -> None:
        for item in self._unstarted:
            if states := self._queued.get(item):
                self._writes.append((item, self._writer.submit(self._write, item, states)))
        self._unstarted.clear()

    def _write(self, item: Item, states: tuple[State, ...]) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if shutil.disk_usage(self._folder).free < item.size + _LEAVE_FREE:
            raise OSError("less than 1 GiB of the disk is free")
        write_item(self._folder, self._identity_of(item), item, states)

    def failed_writes(self, *, wait: bool = False) -> Iterator[Item]:
        """Takes note of the writes that have ended. With `wait`, of all."""
        while self._writes and (wait or self._writes[0][1].done()):
            item, write = self._writes.popleft()
            error = write.exception()
            self._dequeue(item)
            trouble = f"Conversations are not saved to {self._folder}: {error}." if error else None
            if trouble and not self.trouble:
                _log.warning("%s", trouble)
            self.trouble = trouble
            if error and item.on_disk:
                self.remove(item)
                yield item

    def remove(self, item: Item) -> None:
        self._files.discard(name_of(item))
        self._forget(name_of(item))

    def evict(self) -> list[Item]:
        return [item for name in self._files.evict() if (item := self._forget(name))]

    def _forget(self, name: str) -> Item | None:
        if item := self._items.pop(name, None):
            item.on_disk = False
            self._dequeue(item)
        self._writer.submit((self._folder / name).unlink, missing_ok=True)
        return item

    def touch(self, items: Iterable[Item], *, protect: bool) -> None:
        for item in items:
            if item.on_disk:
                self._files.touch(name_of(item), protect=protect)

    def stamp(self, items: Iterable[Item]) -> None:
        """Gives the files this order in time, for the next load's `scan`."""
        self._writer.submit(self._stamp, [name_of(item) for item in items if item.on_disk])

    def _stamp(self, names: list[str]) -> None:
        for at, name in enumerate(names, time.time_ns() // 1000):
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, ns=(at * 1000, at * 1000))

    def close(self) -> None:
        self._writer.shutdown()
