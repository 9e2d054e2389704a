"""A model's prefix files, and the one thread that changes them."""

import contextlib
import logging
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from foredraft.contracts.cache_folder import cache_files
from foredraft.contracts.runner import State
from foredraft.kv_cache.block_file import (
    UnreadableError,
    file_size,
    name_of,
    read_block,
    write_block,
)
from foredraft.kv_cache.disk_budget import DiskBudget
from foredraft.kv_cache.eviction import file_time, is_protected
from foredraft.kv_cache.prefix_index import BlockKind, KvBlock, key_of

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
        self._blocks: dict[str, KvBlock] = {}
        # The bytes of those blocks.
        self.used = 0
        self._writer = ThreadPoolExecutor(1, "disk cache")
        self._writes: deque[tuple[KvBlock, Future[None]]] = deque()
        self._queued: dict[KvBlock, tuple[State, ...]] = {}
        self._queued_bytes = 0
        # Those that have been used since their files' times were set, and the latest use.
        self._touched: set[KvBlock] = set()
        self._microseconds = 0
        self._bytes_per_second = _FIRST_BYTES_PER_SECOND
        # Why the latest write failed, if it did.
        self.warning: str | None = None

    def _identity_of(self, block: KvBlock) -> bytes:
        return self._whole_identity if block.kind is BlockKind.WHOLE else self.identity

    def scan(self) -> dict[bytes, list[KvBlock]]:
        """The files' blocks by identity, the oldest first. Another recipe may want the others."""
        found = defaultdict(list)
        for file in sorted(cache_files(self._folder), key=lambda file: file.mtime_ns):
            with contextlib.suppress(UnreadableError):
                identity, block = read_block(file.path, with_states=False)
                block.used_ns = file.mtime_ns
                if identity == self._identity_of(block):
                    self._blocks[file.name] = block
                    self.used += block.size
                    found[self.identity].append(block)
                elif block.kind is BlockKind.CELLS:
                    found[identity].append(block)
        return found

    def read(self, block: KvBlock) -> tuple[State, ...]:
        """Raises `UnreadableError`."""
        if states := self._queued.get(block):
            return states
        identity, read = read_block(self._folder / name_of(block), with_states=True)
        if (identity, read.length, read.size) != (
            self._identity_of(block),
            block.length,
            block.size,
        ):
            raise UnreadableError(f"{name_of(block)}: another model has written it since")
        return read.states or ()

    def read_seconds(self, blocks: list[KvBlock]) -> float:
        size = sum(block.size for block in blocks)
        return size / self._bytes_per_second + len(blocks) * _SECONDS_PER_FILE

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

    def write(self, block: KvBlock, states: tuple[State, ...]) -> None:
        # Otherwise a conversation's start could be evicted, as old, for its end.
        self.stamp()
        block.on_disk = True
        block.used_ns = block.used_ns or self._now(protected=False)
        self.used += block.size * (name_of(block) not in self._blocks)
        self._blocks[name_of(block)] = block
        self._queued_bytes += block.size * (block not in self._queued)
        self._queued[block] = states
        self._writes.append((block, self._writer.submit(self._write, block, states)))

    def _write(self, block: KvBlock, states: tuple[State, ...]) -> None:
        if block.on_disk:
            with self.budget.reserve(self._folder / name_of(block), file_size(block, len(states))):
                write_block(self._folder, self._identity_of(block), block, states)
                self._stamp([block])

    def lost(self, *, wait: bool = False) -> Iterator[KvBlock]:
        """Those whose writes have failed or whose files have gone. `wait` waits for all writes."""
        while self._writes and (wait or self._writes[0][1].done()):
            block, write = self._writes.popleft()
            error = write.exception()
            if self._queued.pop(block, None):
                self._queued_bytes -= block.size
            warning = f"Conversations are not saved to {self._folder}: {error}." if error else None
            if warning and not self.warning:
                _log.warning("%s", warning)
            self.warning = warning
            if error and block.on_disk:
                self._forget(block)
                yield block
        while self.budget.evicted:
            if gone := self._blocks.get(self.budget.evicted.popleft()):
                self._forget(gone)
                yield gone

    def remove(self, block: KvBlock) -> None:
        self._forget(block)
        self._writer.submit((self._folder / name_of(block)).unlink, missing_ok=True)

    def _forget(self, block: KvBlock) -> None:
        block.on_disk = False
        self.used -= self._blocks.pop(name_of(block)).size
        self._touched.discard(block)

    def touch(self, blocks: Iterable[KvBlock], *, protect: bool) -> None:
        for block in blocks:
            block.used_ns = self._now(protected=protect or is_protected(block.used_ns))
            if block.on_disk:
                self._touched.add(block)

    def _now(self, *, protected: bool) -> int:
        self._microseconds = max(self._microseconds + 1, time.time_ns() // 1000)
        return file_time(self._microseconds, protected=protected)

    def stamp(self) -> None:
        """Gives the files the times of their last use, by which they are evicted."""
        if self._touched:
            self._writer.submit(self._stamp, self._touched)
            self._touched = set()

    def _stamp(self, blocks: Iterable[KvBlock]) -> None:
        for block in blocks:
            try:
                os.utime(self._folder / name_of(block), ns=(block.used_ns, block.used_ns))
            except FileNotFoundError:
                self.budget.evicted.append(name_of(block))
            except OSError:
                continue

    def close(self) -> None:
        self.stamp()
        self._writer.shutdown()
        self.budget.close()
