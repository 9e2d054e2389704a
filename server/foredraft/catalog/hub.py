"""A repository on the Hugging Face Hub, and downloads into the Hub's cache.

`hf_hub_download` cannot resume, and gives a file its name before a receipt could record it. So the
files are laid out here as it would lay them out: a blob, and a link to it in the commit's snapshot.
"""

import errno
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi, HfFileMetadata, constants, errors, file_download
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

from foredraft.catalog.checkpoint import is_gguf
from foredraft.catalog.files.store import Store
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.contracts.errors import DownloadError, ModelLoadError
from foredraft.contracts.gguf_header import read_header
from foredraft.platform.atomic import atomic_write, publish

_LISTING_SECONDS = 30
_SHA256_DIGITS = 64


class UnavailableError(DownloadError):
    """The repository does not exist, or is closed to this user."""


def require_space(folder: Path, needed: int, what: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise DownloadError(
            f"The disk is too full for {what}: it needs {needed / 1e9:.1f} GB under {folder}, "
            f"which has {free / 1e9:.1f} GB free."
        )


@dataclass(frozen=True)
class Repository:
    """Pinned to one commit, so that the parts of a split file belong together."""

    name: str
    revision: str
    # Sizes by file name; 0 where the Hub gives none.
    files: dict[str, int]
    store: Store
    on_progress: OnProgress

    @classmethod
    def open(cls, name: str, store: Store, on_progress: OnProgress) -> "Repository":
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        with explained(name):
            info = HfApi().model_info(name, files_metadata=True, timeout=_LISTING_SECONDS)
        files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return cls(name, info.sha or "main", files, store, on_progress)

    @property
    def _snapshot(self) -> Path:
        return self.store.repo_folder(self.name) / "snapshots" / self.revision

    def download(self, names: list[str]) -> list[Path]:
        snapshot = self._snapshot
        missing = [name for name in names if not (snapshot / name).is_file()]
        begun = sum(path.stat().st_size for path in self.store.partial_downloads(self.name))
        require_space(
            self.store.hub_cache, sum(map(self.files.__getitem__, missing)) - begun, self.name
        )
        with self.store.changing_receipt(snapshot) as receipt:
            receipt.published = {name: size for name, size in self.files.items() if is_gguf(name)}
        for name in missing:
            with explained(f"{self.name}:{name}"):
                self._download(name)
        return [snapshot / name for name in names]

    def download_gguf(self, names: list[str]) -> Path:
        paths = self.download(names)
        for name, path in zip(names, paths, strict=True):
            try:
                read_header(path)
            except ModelLoadError as error:
                if isinstance(error.__cause__, OSError):
                    raise
                if not self.store.is_ours(path):
                    raise DownloadError(f"{error} Another program put that file there.") from error
                for file in self.store.with_blobs([path]):
                    file.unlink(missing_ok=True)
                raise DownloadError(f"{self.name}:{name} was discarded. {error}") from error
        return paths[0]

    def _download(self, name: str) -> None:
        """The receipt, then the link, then the blob: after a kill, `rm` finds whatever is there."""
        url = file_download.hf_hub_url(self.name, name, revision=self.revision)
        about = file_download.get_hf_file_metadata(url)
        folder, link = self.store.repo_folder(self.name), self._snapshot / name
        is_inside = link.is_relative_to(folder / "snapshots") and ".." not in link.parts
        if not (is_inside and re.fullmatch(r"[\w-]+", about.etag or "")):
            raise ValueError("the Hub gives it no name or ETag that a file can have.")
        blob = folder / "blobs" / str(about.etag)
        partial = blob.with_suffix(".partial")
        # The library's own lock, so other programs wait for this download too.
        lock = self.store.hub_cache / ".locks" / folder.name / f"{blob.name}.lock"
        for path in (blob, link, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with self.store.changing_receipt(self._snapshot) as receipt:
            receipt.started[name] = blob.name
        begun = partial.stat().st_size if partial.exists() else 0
        self.on_progress(Progress("download", name, begun, self.files[name]))
        with FileLock(lock):
            if link.is_file():
                return
            is_new = not blob.exists()
            if is_new:
                self._transfer(name, url, about, partial)
            source = partial if is_new else blob
            with self.store.changing_receipt(self._snapshot) as receipt:
                receipt.downloaded[name] = source.stat().st_mtime_ns
            link.unlink(missing_ok=True)
            if file_download.are_symlinks_supported(folder):
                link.symlink_to(os.path.relpath(blob, link.parent))
                if is_new:
                    publish(partial, blob)
            elif is_new:
                publish(partial, link)
            else:
                with atomic_write(link) as copy:
                    shutil.copy2(blob, copy)

    def _transfer(self, name: str, url: str, about: HfFileMetadata, partial: Path) -> None:
        options: dict[str, Any] = {
            "headers": build_hf_headers(),
            "expected_size": about.size,
            "displayed_filename": name,
            "tqdm_class": _bar_class(name, self.files[name], self.on_progress),
        }
        size, xet = about.size or 0, about.xet_file_data
        if xet and size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            # Only Xet serves a file this large, and it cannot resume.
            partial.unlink(missing_ok=True)
            file_download.xet_get(incomplete_path=partial, xet_file_data=xet, **options)
            return
        with partial.open("ab") as file:
            if file.tell() > size or len(partial.stem) != _SHA256_DIGITS:
                file.seek(file.truncate(0))
            begun = file.tell()
            file_download.http_get(url, file, resume_size=begun, **options)
        # A power cut can leave a file longer than what was written to it.
        if begun and _sha256(partial) != about.etag:
            partial.unlink()
            raise ValueError("its first part was damaged, and is discarded. Pull it again.")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _bar_class(name: str, size: int, on_progress: OnProgress) -> Any:
    """The library reports progress only to something shaped like a tqdm bar."""
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    class Bar(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
        def __init__(self, *_: Any, **options: Any) -> None:
            super().__init__(total=size or options.get("total"), disable=True)
            self.update(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            on_progress(Progress("download", name, int(self.n), int(self.total or 0)))

        def update_transfer(self, n: float = 1) -> None:
            """Having this method keeps Xet from opening a second bar, for network bytes."""

    return Bar


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise UnavailableError(
            f"{what} is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise UnavailableError(
                f"Hugging Face does not give {what} (HTTP {status}). Check the name; "
                "a private repository needs HF_TOKEN."
            ) from error
        raise DownloadError(f"Hugging Face answered HTTP {status} for {what}.") from error
    except errors.OfflineModeIsEnabled as error:
        raise DownloadError(f"{what} is not downloaded, and HF_HUB_OFFLINE is set.") from error
    except Exception as error:
        # The HTTP client and Xet each raise types of their own, which change between releases.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise DownloadError(f"Cannot download {what}: {reason}") from error
