"""A model's learners: one for each cache salt, trained when idle and kept in files."""

import hashlib
import io
import logging
import time
import zipfile
from collections import OrderedDict
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.heads.output_rows import OutputRows
from foredraft.platform.atomic import atomic_write
from foredraft.speculation.drafters.learned.basis import Basis
from foredraft.speculation.drafters.learned.learner import Learner, learner_bytes

_log = logging.getLogger("foredraft.engine")

VERSION = 1
_MOST_FILES = 16
# A file is tens of megabytes, so short of a shutdown it is written no more often than this.
_SAVE_SECONDS = 300.0
_LEAST_SAVED = 200
_thread_pools = cache(ThreadpoolController)


class Budget(Protocol):
    """The model's part of the disk. Either call may block."""

    def reserve(self, path: Path, size: int) -> AbstractContextManager[object]: ...

    def prune_learned(self, keep: int) -> None: ...


@dataclass(frozen=True)
class Source:
    """The model that is learned from, and where that is kept."""

    vocabulary_size: int
    # Without it there is no head.
    layer: OutputRows | None = None
    # What a file must have been learned from.
    identity: str = ""
    folder: Path | None = None
    # What every salt starts from, if the file exists.
    head_start: Path | None = None
    budget: Budget | None = None
    # How many salts' learners the memory plan has room for.
    max_learners: int = 8


@dataclass
class _Loaded:
    learner: Learner
    saved_examples: int
    saved_at: float = -_SAVE_SECONDS
    has_new_head: bool = False


class Learners:
    """Files are read and written on one thread of its own, so a read sees every earlier write."""

    def __init__(self, source: Source) -> None:
        self.vocabulary_size = source.vocabulary_size
        self.warnings: list[str] = []
        self._source, self._layer = source, source.layer
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        self._reading: dict[str, Future[Learner]] = {}
        self._writing: Future[None] | None = None
        self._basis: Basis | None = None
        self._is_crowded = False
        self._work: Iterator[None] | None = None
        self._files = ThreadPoolExecutor(1, "learned-files")

    @property
    def head_start(self) -> Learner | None:
        """For reading only. It has seen nobody's text. None while it is being read."""
        return None if self.is_opening or not self._source.head_start else self._opened.result()

    @property
    def is_opening(self) -> bool:
        """Whether the head start is being read. That begins now, since a load may never draft."""
        return self._source.head_start is not None and not self._opened.done()

    @cached_property
    def _opened(self) -> Future[Learner | None]:
        return self._files.submit(self._open_head_start)

    def _open_head_start(self) -> Learner | None:
        learner = self._read(self._source.head_start)
        self._basis = self._basis or (learner.basis if learner else None)
        return learner

    def of(self, salt: str) -> Learner | None:
        """None while its file is being read, or until an idle spell has made room for it."""
        self._collect()
        if loaded := self._loaded.get(salt):
            self._loaded.move_to_end(salt)
            return loaded.learner
        if salt in self._reading:
            return None
        path = self._path(salt)
        if len(self._loaded) + len(self._reading) >= self._source.max_learners:
            self._is_crowded = True
        elif self.is_opening or self.head_start or path:
            self._reading[salt] = self._files.submit(self._open, path)
        else:
            self._loaded[salt] = _Loaded(Learner(self.vocabulary_size), 0)
            return self._loaded[salt].learner
        return None

    def _collect(self) -> None:
        for salt in [salt for salt, future in self._reading.items() if future.done()]:
            learner = self._reading.pop(salt).result()
            self._loaded[salt] = _Loaded(learner, learner.examples.total)

    def _open(self, path: Path | None) -> Learner:
        learner = self._read(path) or (self.head_start and self._read(self._source.head_start))
        return learner or Learner(self.vocabulary_size)

    def work_while_idle(self) -> bool:
        """Does a few milliseconds of work. False once there is none."""
        work, self._work = self._work or self._idle_work(), None
        try:
            # Another model, or another program, may need the other cores.
            with _thread_pools().limit(limits=1, user_api="blas"):
                next(work)
        except StopIteration:
            return False
        except Exception as error:
            # Training would fail again, and stand in the way of saving.
            self._layer = None
            reason = error if isinstance(error, ModelLoadError) else type(error).__name__
            self._warn(f"The learned drafter trains no more heads: {reason}", exc_info=True)
            return False
        self._work = work
        return True

    def close(self) -> None:
        for salt, loaded in self._loaded.items():
            if self._writing:
                self._writing.result()
            self._save(salt, loaded)
        self._files.shutdown()

    def _idle_work(self) -> Generator[None, None, None]:
        self._collect()
        while self._layer and (
            due := [each for each in self._loaded.values() if each.learner.has_training_to_do]
        ):
            self._basis = self._basis or (yield from Basis.find(self._layer))
            due[-1].has_new_head = True
            yield from due[-1].learner.train(self._basis)
        for salt, loaded in list(self._loaded.items()):
            is_evicted = self._is_crowded and salt == next(iter(self._loaded))
            if is_evicted or time.monotonic() - loaded.saved_at > _SAVE_SECONDS:
                # A write holds a copy of the learner, and the plan has room for one.
                while self._writing and not self._writing.done():
                    yield
                self._save(salt, loaded)
            if is_evicted:
                self._is_crowded = False
                del self._loaded[salt]

    def _path(self, salt: str) -> Path | None:
        digest = hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()[:32]
        return self._source.folder and self._source.folder / f"{digest}.v{VERSION}.npz"

    def _save(self, salt: str, loaded: _Loaded) -> None:
        total, path = loaded.learner.examples.total, self._path(salt)
        if path and (total - loaded.saved_examples >= _LEAST_SAVED or loaded.has_new_head):
            loaded.saved_examples, loaded.saved_at = total, time.monotonic()
            loaded.has_new_head = False
            self._writing = self._files.submit(self._write, path, loaded.learner.stored())

    def _write(self, path: Path, arrays: dict[str, NDArray[Any]]) -> None:
        budget, identity = self._source.budget, self._source.identity
        try:
            if budget is None:
                write_learned(path, identity, arrays)
                return
            # Each array has a header of its own, and two in the archive.
            with budget.reserve(path, sum(array.nbytes + 512 for array in arrays.values())):
                write_learned(path, identity, arrays)
            budget.prune_learned(keep=_MOST_FILES)
        except Exception as error:
            self._warn(f"What the learned drafter knows cannot be saved in {path.parent}: {error}")

    def _read(self, path: Path | None) -> Learner | None:
        if path is None:
            return None
        try:
            arrays = _read_arrays(path, learner_bytes(self.vocabulary_size))
            if (version := int(arrays["version"])) != VERSION:
                raise ValueError(f"its format is version {version}, and this one is {VERSION}")
            if str(arrays["identity"]) != self._source.identity:
                raise ValueError("it was learned from another model")
            layer = self._layer if "directions" in arrays else None
            learner = Learner(self.vocabulary_size)
            learner.restore(arrays, Basis(layer, arrays) if layer else None)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:
            # zipfile and numpy raise a dozen kinds of error for a damaged file.
            self._warn(f"The learned drafter starts afresh, since {path} cannot be used: {error}")
            return None
        return learner

    def _warn(self, warning: str, *, exc_info: bool = False) -> None:
        warning = warning.rstrip(".") + "."
        _log.warning("%s", warning, exc_info=exc_info)
        if warning not in self.warnings:
            self.warnings[:] = [*self.warnings[1 - _MOST_FILES :], warning]


def _read_arrays(path: Path, most_bytes: int) -> dict[str, NDArray[Any]]:
    """`np.load` would trust an array's header before its checksum, or never reach the checksum."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > most_bytes:
            raise ValueError("it is larger than any that Foredraft writes")
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
        }


def write_learned(path: Path, identity: str, arrays: dict[str, NDArray[Any]]) -> None:
    """Only its owner can read the file, since it holds pieces of text."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    contents: dict[str, Any] = {"version": VERSION, "identity": identity, **arrays}
    with atomic_write(path, mode=0o600) as partial, partial.open("wb") as file:
        np.savez(file, **contents)
