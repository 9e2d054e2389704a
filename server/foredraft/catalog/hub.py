"""A repository on the Hugging Face Hub."""

import errno
import hashlib
import logging
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

from foredraft.catalog.atomic import publish
from foredraft.catalog.checkpoint import is_gguf
from foredraft.catalog.files.receipts import changing_receipt
from foredraft.catalog.files.store import Store
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.contracts.errors import DownloadError, ModelLoadError
from foredraft.contracts.gguf_header import read_header

_LISTING_SECONDS = 30
_ABANDONED_SECONDS = 600
_WEIGHTS = (".gguf", ".safetensors")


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
        with _explained(name):
            info = HfApi().model_info(name, files_metadata=True, timeout=_LISTING_SECONDS)
        files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return cls(name, info.sha or "main", files, store, on_progress)

    @property
    def _snapshot(self) -> Path:
        return self.store.repo_folder(self.name) / "snapshots" / self.revision

    def download(self, names: list[str]) -> list[Path]:
        folder = self.store.repo_folder(self.name)
        _remove_abandoned(folder / "blobs")
        snapshot = self._snapshot
        missing = [name for name in names if not (snapshot / name).is_file()]
        begun = sum(path.stat().st_size for path in self.store.cut_downloads(self.name))
        require_space(
            self.store.hub_cache, sum(map(self.files.__getitem__, missing)) - begun, self.name
        )
        with changing_receipt(self.store.receipt_path(snapshot)) as receipt:
            receipt.published = {name: size for name, size in self.files.items() if is_gguf(name)}
        for name in missing:
            path = self._download(name)
            with changing_receipt(self.store.receipt_path(snapshot)) as receipt:
                receipt.downloaded[name] = path.stat().st_mtime_ns
        return [snapshot / name for name in names]

    def download_gguf(self, names: list[str]) -> Path:
        paths = self.download(names)
        for name, path in zip(names, paths, strict=True):
            try:
                read_header(path)
            except ModelLoadError as error:
                path.resolve().unlink()
                path.unlink(missing_ok=True)
                raise DownloadError(f"{self.name}:{name} was discarded. {error}") from error
        return paths[0]

    def _download(self, name: str) -> Path:
        bar = _bar_class(name, self.files[name], self.on_progress)
        with _explained(f"{self.name}:{name}"):
            # Larger files are served only through Xet.
            if (
                name.lower().endswith(_WEIGHTS)
                and self.files[name] <= constants.MAX_HTTP_DOWNLOAD_SIZE
            ):
                self._download_blob(name, bar)
            path = hf_hub_download(
                self.name,
                name,
                revision=self.revision,
                cache_dir=self.store.hub_cache,
                tqdm_class=bar,
            )
        return Path(path)

    def _download_blob(self, name: str, bar: Any) -> None:
        """Goes on from where a cut download stopped, which `hf_hub_download` does not.

        That then finds the blob in the cache, and only links to it.
        """
        url = hf_hub_url(self.name, name, revision=self.revision)
        about = get_hf_file_metadata(url)
        if not re.fullmatch(r"\w+", etag := about.etag or ""):
            return
        blob = self.store.repo_folder(self.name) / "blobs" / etag
        blob.parent.mkdir(parents=True, exist_ok=True)
        partial = blob.with_suffix(".partial")
        with FileLock(self.store.receipt_path(self._snapshot).with_name(f"{etag}.lock")):
            if blob.exists():
                return
            with partial.open("ab") as file:
                if about.size is not None and file.tell() > about.size:
                    file.seek(file.truncate(0))
                begun = file.tell()
                http_get(
                    url,
                    file,
                    resume_size=begun,
                    headers=build_hf_headers(),
                    expected_size=about.size,
                    displayed_filename=name,
                    tqdm_class=bar,
                )
            # A power cut can leave a file longer than what was written to it.
            if begun and len(etag) == 64 and _sha256(partial) != etag:
                partial.unlink()
                raise ValueError("its first part was damaged, and is discarded. Pull it again.")
            publish(partial, blob)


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


def _remove_abandoned(blobs: Path) -> None:
    """A killed download leaves a file that the library neither resumes nor removes."""
    for path in blobs.glob("*.incomplete"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


@contextmanager
def _explained(what: str) -> Iterator[None]:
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
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = str(cause or error).partition("\n")[0] or type(error).__name__
        raise DownloadError(f"Cannot download {what}: {reason}") from error
