"""One budget for the cached files of all models and all processes on a home.

A ledger beside the models' folders counts what has been written, and its lock is held through each
write, so the budget holds at every moment. Deletions are not entered: when the ledger says that
there is no room, the files are counted again, and the least valuable go.

Only its own process deletes a loaded model's files. Another asks it to, through the ledger.
"""

import logging
import os
import shutil
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock
from pydantic import TypeAdapter

from foredraft.contracts.cache_folder import (
    LEARNED,
    CacheFile,
    cache_files,
    is_loaded,
    mark_loaded,
    model_folders,
    remove_if_empty,
    whole_pages,
)
from foredraft.kv_cache.eviction import eviction_order

_log = logging.getLogger("foredraft.engine")

# Without `cache_disk_mb`, the cache takes this share of the disk that would be free without it.
_DISK_SHARE, _MOST_BYTES = 0.25, 20 << 30
_LEAVE_FREE = 1 << 30
# A load reads the header of each of its model's files.
_MOST_FILES = 65536
# Counting all files takes a while, so an eviction makes room for many writes.
_KEPT_SHARE = 0.9
# Learned files cannot be computed again, so conversations make way for them up to this share.
_LEARNED_SHARE = 0.5
_EXPIRY_DAYS = 30
# How often a process looks whether it is asked for room, and how long the other waits for that.
_WATCH_SECONDS, _ANSWER_SECONDS = 1.0, 5.0
# How long a write, and a load, wait for another process's writes.
_LOCK_SECONDS, _LOAD_LOCK_SECONDS = 30.0, 1.0
_LEDGER, _LOCK = "foredraft-usage.json", "foredraft-usage.lock"


@dataclass
class _Ledger:
    """All but `files` are by the name of a model's folder."""

    used: dict[str, int] = field(default_factory=dict)
    files: int = 0
    # `cache_disk_mb` at its latest load, in bytes, where that was set.
    limits: dict[str, int] = field(default_factory=dict)
    # The size of a file for which it is asked to make room.
    asked: dict[str, int] = field(default_factory=dict)
    version: Literal[1] = 1


_FORMAT = TypeAdapter(_Ledger)


class DiskBudget:
    """A loaded model's part in the budget. Any thread may use it, and may have to wait."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        """`limit` bounds this model's files. All models' together keep to the largest limit."""
        self.folder = folder
        # The names of this model's files that were evicted, for its index to take.
        self.evicted: deque[str] = deque()
        self._root, self._name, self._limit = folder.parent, folder.name, limit
        self._mark: BaseFileLock | None = None
        self._closed = threading.Event()
        # What has been written to the ledger while its lock is held.
        self._saved = b""
        # A model that never writes leaves no trace.
        with suppress(OSError):
            if folder.is_dir():
                self._mark = mark_loaded(folder)
            if model_folders(self._root):
                with self._ledger(_LOAD_LOCK_SECONDS) as ledger:
                    self._expire()
                    self._count(ledger)
                    if self._mark:
                        self._join(ledger)
                    self._make_room(ledger, 0, ask=False)
        threading.Thread(target=_watch, args=(weakref.ref(self), self._closed), daemon=True).start()

    @property
    def capacity(self) -> int:
        """The most that this model's files could ever take."""
        return self._limit or _MOST_BYTES

    @contextmanager
    def reserve(self, path: Path, size: int) -> Iterator[None]:
        """Makes room for a file, to be written within the block. Raises `OSError` without any."""
        size, learned = whole_pages(size), path.parent.name == LEARNED
        for folder in (self._root, self.folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        for ask in (True, False):
            with self._ledger() as ledger:
                self._join(ledger)
                growth = self._learned_growth(ledger, path, size) if learned else size
                if growth > (budget := self._budgets(ledger)[1]):
                    raise OSError(self._no_room(size, budget))
                asked = self._make_room(ledger, growth, ask=ask)
                if not any(self._overflows(ledger, growth)):
                    ledger.used[self._name] += growth
                    ledger.files += 1
                    # A kill must not leave a file that the ledger lacks.
                    self._save(ledger)
                    path.parent.mkdir(0o700, exist_ok=True)
                    yield
                    return
            deadline = time.monotonic() + _ANSWER_SECONDS
            while asked & self._read().asked.keys() and time.monotonic() < deadline:
                time.sleep(_WATCH_SECONDS / 10)
        raise OSError(self._no_room(size, budget))

    def prune_learned(self, keep: int) -> None:
        files = [file for file in cache_files(self.folder) if file.is_learned]
        files.sort(key=lambda file: file.mtime_ns)
        self._delete(files[:-keep], f"a model keeps its {keep} newest learned files")

    def close(self) -> None:
        self._closed.set()
        if mark := self._mark:
            self._mark = None
            mark.release()
            with suppress(OSError):
                Path(mark.lock_file).unlink()

    def answer(self) -> None:
        """Makes room if another process has asked for it."""
        if self._mark and self._name in self._read().asked:
            with self._ledger() as ledger:
                self._evict_for_home(ledger, ledger.asked.pop(self._name, 0), passed_over=set())

    @contextmanager
    def _ledger(self, timeout: float = _LOCK_SECONDS) -> Iterator[_Ledger]:
        with FileLock(self._root / _LOCK, timeout, mode=0o600):
            ledger, self._saved = self._read(), b""
            if not ledger.used:
                self._count(ledger)
            try:
                yield ledger
            finally:
                # A full disk must not keep files from being deleted.
                with suppress(OSError):
                    self._save(ledger)

    def _read(self) -> _Ledger:
        try:
            return _FORMAT.validate_json((self._root / _LEDGER).read_bytes())
        except (OSError, ValueError):
            return _Ledger()

    def _save(self, ledger: _Ledger) -> None:
        """In place, since ext4 flushes a file that is replaced or emptied."""
        if (data := _FORMAT.dump_json(ledger)) != self._saved:
            descriptor = os.open(self._root / _LEDGER, os.O_RDWR | os.O_CREAT, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.truncate()
            self._saved = data

    def _join(self, ledger: _Ledger) -> None:
        """The user may have deleted the folder, and the mark with it."""
        if not (self._closed.is_set() or (self._mark and Path(self._mark.lock_file).exists())):
            self._mark = mark_loaded(self.folder)
        ledger.used.setdefault(self._name, 0)
        ledger.limits.pop(self._name, None)
        if self._limit:
            ledger.limits[self._name] = self._limit

    def _count(self, ledger: _Ledger) -> list[CacheFile]:
        folders = {*model_folders(self._root), *filter(Path.is_dir, [self.folder])}
        files = [file for folder in folders for file in cache_files(folder)]
        ledger.used, ledger.files = {folder.name: 0 for folder in folders}, len(files)
        for file in files:
            ledger.used[file.folder.name] += file.size
        ledger.limits = {name: n for name, n in ledger.limits.items() if name in ledger.used}
        ledger.asked = {name: n for name, n in ledger.asked.items() if name in ledger.used}
        return files

    def _budgets(self, ledger: _Ledger) -> tuple[int, int]:
        """That of all models together, and this model's."""
        space = shutil.disk_usage(self._root).free + sum(ledger.used.values())
        default = min(_MOST_BYTES, int(_DISK_SHARE * space))
        own = self._limit or default
        others = (ledger.limits.get(name, default) for name, used in ledger.used.items() if used)
        total = max(0, min(max([own, *others]), space - _LEAVE_FREE))
        return total, min(own, total)

    def _overflows(self, ledger: _Ledger, size: int) -> tuple[bool, bool]:
        """Whether one more file is too much for the home's budget, and for this model's."""
        total, own = self._budgets(ledger)
        return (
            sum(ledger.used.values()) + size > total or ledger.files >= _MOST_FILES,
            ledger.used.get(self._name, 0) + size > own,
        )

    def _make_room(self, ledger: _Ledger, size: int, *, ask: bool) -> set[str]:
        """Returns the loaded models that it has asked. One that has yet to answer an earlier
        request is passed over, and without `ask` they all are."""
        if self._overflows(ledger, size)[1]:
            files = [file for file in self._count(ledger) if file.folder == self.folder]
            own = self._budgets(ledger)[1]
            victims = _victims(files, own, ledger.used.get(self._name, 0) + size, 0)
            self._delete(victims, f"this model's cache keeps to {own / 2**20:.0f} MiB", ledger)
        if not self._overflows(ledger, size)[0]:
            return set()
        loaded = self._loaded_elsewhere()
        due = self._evict_for_home(ledger, size, loaded & ledger.asked.keys() if ask else loaded)
        ledger.asked |= dict.fromkeys(due, size)
        return due

    def _evict_for_home(self, ledger: _Ledger, size: int, passed_over: set[str]) -> set[str]:
        """Returns the other loaded models that have files among the least valuable."""
        files = [file for file in self._count(ledger) if file.folder.name not in passed_over]
        total, loaded = self._budgets(ledger)[0], self._loaded_elsewhere()
        victims = _victims(files, total, sum(ledger.used.values()) + size, ledger.files)
        self._delete(
            (file for file in victims if file.folder.name not in loaded),
            f"all models' caches together keep to {total / 2**20:.0f} MiB",
            ledger,
        )
        return loaded.intersection(file.folder.name for file in victims)

    def _learned_growth(self, ledger: _Ledger, path: Path, size: int) -> int:
        """What a learned file adds to the one that it replaces. Only those that have gone unused
        for long make way for it, and only where learned files have filled their share."""
        files = [file for file in self._count(ledger) if file.is_learned]
        growth = size - sum(file.size for file in files if file.path == path)
        total, own = (int(_LEARNED_SHARE * budget) for budget in self._budgets(ledger))
        if growth <= 0:
            return 0
        if growth + sum(file.size for file in files if file.folder == self.folder) > own:
            raise OSError(self._no_room(size, own, "the learned files' half of the disk cache"))
        excess = growth + sum(file.size for file in files) - total
        loaded, victims = {self._name, *self._loaded_elsewhere()}, []
        for file in sorted(files, key=lambda file: file.mtime_ns):
            if excess > 0 and file.folder.name not in loaded and _has_expired(file.mtime_ns):
                victims.append(file)
                excess -= file.size
        if excess > 0:
            raise OSError(self._no_room(size, total, "the learned files' half of the disk cache"))
        self._delete(victims, f"it has not been used for {_EXPIRY_DAYS} days", ledger)
        return growth

    def _loaded_elsewhere(self) -> set[str]:
        return {f.name for f in model_folders(self._root) if f != self.folder and is_loaded(f)}

    def _expire(self) -> None:
        """Conversations hold prompts, so those of a model that is no longer used do not stay."""
        self._delete((f for f in cache_files(self.folder) if f.is_partial), "a write was cut short")
        for folder in model_folders(self._root):
            if _has_expired(folder.stat().st_mtime_ns) and not is_loaded(folder):
                files = [file for file in cache_files(folder) if not file.is_learned]
                self._delete(files, f"the model has not been used for {_EXPIRY_DAYS} days")

    def _delete(
        self, files: Iterable[CacheFile], reason: str, ledger: _Ledger | None = None
    ) -> None:
        counts, sizes = Counter[Path](), Counter[Path]()
        for file in files:
            # Windows refuses while another process reads it.
            with suppress(OSError):
                file.path.unlink()
                counts[file.folder] += 1
                sizes[file.folder] += file.size
                if file.folder == self.folder:
                    self.evicted.append(file.name)
        for folder, count in counts.items():
            if ledger:
                ledger.used[folder.name] -= sizes[folder]
                ledger.files -= count
            mebibytes = sizes[folder] / 2**20
            _log.info("Deleted %d files (%.1f MiB) in %s: %s.", count, mebibytes, folder, reason)
            if folder != self.folder:
                remove_if_empty(folder)

    def _no_room(self, size: int, budget: int, part: str = "the disk cache") -> str:
        if shutil.disk_usage(self._root).free < _LEAVE_FREE + size:
            return "less than 1 GiB of the disk would be free"
        return (
            f"{part} ({budget / 2**20:.1f} MiB) has no room for a file of {size / 2**20:.1f} MiB. "
            "Raise cache_disk_mb"
        )


def _victims(files: list[CacheFile], budget: int, used: int, count: int) -> list[CacheFile]:
    """Those that must go for the `used` bytes and the `count` of files to be well within bounds."""
    victims: list[CacheFile] = []
    for file in eviction_order([file for file in files if not file.is_learned], budget):
        if used <= _KEPT_SHARE * budget and count - len(victims) <= _KEPT_SHARE * _MOST_FILES:
            break
        victims.append(file)
        used -= file.size
    return victims


def _has_expired(mtime_ns: int) -> bool:
    return time.time() - mtime_ns / 1e9 > _EXPIRY_DAYS * 24 * 3600


def _watch(reference: "weakref.ref[DiskBudget]", closed: threading.Event) -> None:
    while not closed.wait(_WATCH_SECONDS) and (budget := reference()):
        with suppress(OSError):
            budget.answer()
        del budget
