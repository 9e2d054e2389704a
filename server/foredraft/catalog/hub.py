"""A repository on the Hugging Face Hub."""

import errno
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download

from foredraft.catalog.progress import OnProgress, Progress
from foredraft.catalog.store import Store
from foredraft.contracts.errors import DownloadError, ModelLoadError
from foredraft.contracts.gguf_header import read_header

_LISTING_SECONDS = 30
_ABANDONED_SECONDS = 600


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

    def download(self, names: list[str]) -> list[Path]:
        folder = self.store.repo_folder(self.name)
        _remove_abandoned(folder / "blobs")
        snapshot = folder / "snapshots" / self.revision
        missing = sum(self.files[name] for name in names if not (snapshot / name).is_file())
        require_space(self.store.hub_cache, missing, self.name)
        return [self._download(name) for name in names]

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
        with _explained(f"{self.name}:{name}"):
            path = hf_hub_download(
                self.name,
                name,
                revision=self.revision,
                cache_dir=self.store.hub_cache,
                tqdm_class=_bar_class(name, self.files[name], self.on_progress),
            )
        return Path(path)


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
