"""Where a GGUF's cached files lie, which files there are Foredraft's, and whether they are in use.

The cache's folder may be a link to one that holds other things, so a file is counted or deleted
only if it and its folder have names that Foredraft gives.
"""

import errno
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock

LEARNED = "learned"
_PAGE = 4096
_FOLDER = re.compile(r".*-[0-9a-f]{12}", re.DOTALL)
_PREFIX_FILE = re.compile(r"\.?[0-9a-f]{32}\.(kv|kv\.\w+\.partial|\d+\.part)")
_LEARNED_FILE = re.compile(r"\.?[0-9a-f]{32}\.v\d+\.(npz|.+\.partial)")
_LOCK_FILE = re.compile(r"[0-9a-f]{32}\.loaded")


@dataclass(frozen=True, slots=True)
class CacheFile:
    # The model's folder, and the file's path within it.
    folder: Path
    name: str
    # In whole pages.
    size: int
    mtime_ns: int

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def is_learned(self) -> bool:
        return self.name.endswith(".npz")

    @property
    def is_partial(self) -> bool:
        return self.name.endswith((".part", ".partial"))


def conversations_folder(cache_folder: Path, model: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(model.resolve())).hexdigest()[:12]
    return cache_folder / f"{model.stem[:80]}-{digest}"


def head_start_file(home: Path, model: Path) -> Path:
    """It holds nobody's text and takes long to make, so it does not expire with those."""
    return Path(f"{conversations_folder(home / 'head-starts', model)}.npz")


def model_folders(cache_folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(cache_folder, _FOLDER) if entry.is_dir()]


def cache_files(folder: Path) -> Iterator[CacheFile]:
    """A model's prefix files and learned files, with those that were never finished."""
    for within, pattern in (("", _PREFIX_FILE), (f"{LEARNED}/", _LEARNED_FILE)):
        for entry in _entries(folder / within, pattern):
            with suppress(OSError):
                if entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    size = whole_pages(status.st_size)
                    yield CacheFile(folder, within + entry.name, size, status.st_mtime_ns)


def whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def mark_loaded(folder: Path) -> BaseFileLock:
    """The mark lasts until the lock is released or its process ends, however that happens."""
    lock = FileLock(folder / f"{uuid.uuid4().hex}.loaded", mode=0o600, thread_local=False)
    lock.acquire()
    return lock


def is_loaded(folder: Path) -> bool:
    """Whether any process has marked the folder. Marks that have ended are cleared."""
    for entry in _entries(folder, _LOCK_FILE):
        try:
            with FileLock(entry.path, timeout=0):
                pass
            Path(entry).unlink(missing_ok=True)
        except OSError:
            return True
    return False


def clear_folder(folder: Path) -> None:
    """Deletes a model's cached files, and no others. Raises `OSError`."""
    if is_loaded(folder):
        raise OSError(errno.EBUSY, "a running server has its model loaded. Unload that first")
    for file in list(cache_files(folder)):
        file.path.unlink(missing_ok=True)
    remove_if_empty(folder)


def remove_if_empty(folder: Path) -> None:
    for place in (folder / LEARNED, folder):
        with suppress(OSError):
            place.rmdir()


def _entries(folder: Path, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry for entry in entries if pattern.fullmatch(entry.name)]
    return []
