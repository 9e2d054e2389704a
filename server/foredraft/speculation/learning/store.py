"""A model's learners: one for each cache salt, trained when idle and kept in files."""

import contextlib
import hashlib
import logging
import time
import zipfile
from collections import OrderedDict
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.output_rows import OutputRows
from foredraft.speculation.learning.basis import Basis
from foredraft.speculation.learning.learner import Learner

_log = logging.getLogger("foredraft.engine")

VERSION = 1
_MOST_IN_MEMORY, _MOST_FILES = 8, 16
# A file is tens of megabytes, so short of a shutdown it is written no more often than this.
_SAVE_SECONDS = 300.0
_LEAST_SAVED = 200
_thread_pools = cache(ThreadpoolController)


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


@dataclass
class _Kept:
    learner: Learner
    saved_examples: int
    saved_at: float = -_SAVE_SECONDS
    has_new_head: bool = False


class Learners:
    def __init__(self, source: Source) -> None:
        self.vocabulary_size = source.vocabulary_size
        # Why learning does less than it should, if it does.
        self.trouble: str | None = None
        self._source, self._layer = source, source.layer
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._head_start = self._read(source.head_start)
        self._basis = self._head_start and self._head_start.basis
        self._is_crowded = False
        self._work: Iterator[None] | None = None
        self._writer = ThreadPoolExecutor(1)

    def head_start(self) -> Learner | None:
        """For reading only. It has seen nobody's text."""
        return self._head_start

    def of(self, salt: str) -> Learner | None:
        """None if too many others are in memory, until the next idle spell has made room."""
        if salt not in self._kept:
            if len(self._kept) == _MOST_IN_MEMORY:
                self._is_crowded = True
                return None
            learner = self._read(self._path(salt)) or (
                self._head_start and self._read(self._source.head_start)
            )
            learner = learner or Learner(self.vocabulary_size)
            self._kept[salt] = _Kept(learner, learner.examples.total)
        self._kept.move_to_end(salt)
        return self._kept[salt].learner

    def work_while_idle(self) -> bool:
        """Does a few milliseconds of work. False once there is none."""
        self._work = self._work or self._idle_work()
        try:
            # Another model, or another program, may need the other cores.
            with _thread_pools().limit(limits=1, user_api="blas"):
                next(self._work)
        except StopIteration:
            self._work = None
        except ModelLoadError as error:
            self._work = self._layer = None
            self._note(f"The learned drafter goes on without a head. {error}")
        return self._work is not None

    def close(self) -> None:
        for salt, kept in self._kept.items():
            self._save(salt, kept)
        self._writer.shutdown()

    def _idle_work(self) -> Generator[None, None, None]:
        while self._layer and (
            due := [kept for kept in self._kept.values() if kept.learner.has_training_to_do]
        ):
            self._basis = self._basis or (yield from Basis.find(self._layer))
            due[-1].has_new_head = True
            yield from due[-1].learner.train(self._basis)
        for salt, kept in list(self._kept.items()):
            if time.monotonic() - kept.saved_at > _SAVE_SECONDS and self._save(salt, kept):
                yield
        if self._is_crowded:
            self._is_crowded = False
            self._save(*self._kept.popitem(last=False))

    def _path(self, salt: str) -> Path | None:
        digest = hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()[:32]
        return self._source.folder and self._source.folder / f"{digest}.v{VERSION}.npz"

    def _save(self, salt: str, kept: _Kept) -> bool:
        total, path = kept.learner.examples.total, self._path(salt)
        if not path or (total - kept.saved_examples < _LEAST_SAVED and not kept.has_new_head):
            return False
        kept.saved_examples, kept.saved_at, kept.has_new_head = total, time.monotonic(), False
        self._writer.submit(self._write, path, kept.learner.stored())
        return True

    def _write(self, path: Path, arrays: dict[str, NDArray[Any]]) -> None:
        try:
            write_learned(path, self._source.identity, arrays)
            files = sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime)
            for file in files[:-_MOST_FILES]:
                file.unlink()
        except OSError as error:
            self._note(f"What the learned drafter knows cannot be saved in {path.parent}: {error}.")

    def _read(self, path: Path | None) -> Learner | None:
        if path is None:
            return None
        learner = Learner(self.vocabulary_size)
        try:
            with path.open("rb") as file, np.load(file) as archive:
                arrays = dict(archive)
            if (version := int(arrays["version"])) != VERSION:
                raise ValueError(f"its format is version {version}, and this one is {VERSION}")
            if str(arrays["identity"]) != self._source.identity:
                raise ValueError("it was learned from another model")
            layer = self._layer if "directions" in arrays else None
            learner.restore(arrays, Basis(layer, arrays) if layer else None)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (
            OSError,
            EOFError,
            ValueError,
            KeyError,
            TypeError,
            zipfile.BadZipFile,
            ModelLoadError,
        ) as error:
            self._note(f"The learned drafter starts afresh, since {path} cannot be used: {error}.")
            return None
        return learner

    def _note(self, trouble: str) -> None:
        _log.warning("%s", trouble)
        self.trouble = trouble


def write_learned(path: Path, identity: str, arrays: dict[str, NDArray[Any]]) -> None:
    """Replaces the file in one step. Only its owner can read it, since it holds pieces of text."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{time.time_ns()}.partial")
    contents: dict[str, Any] = {"version": VERSION, "identity": identity, **arrays}
    try:
        partial.touch(0o600)
        with partial.open("wb") as file:
            np.savez(file, **contents)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
