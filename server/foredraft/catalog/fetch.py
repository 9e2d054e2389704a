"""Runs a download or conversion in a child process, so that its memory all comes back."""

from pathlib import Path

from foredraft.catalog.checkpoint import HubCheckpoint
from foredraft.catalog.files.store import Store
from foredraft.catalog.progress import OnProgress
from foredraft.children.child import run_in_child
from foredraft.children.protocol import Limits
from foredraft.contracts.errors import DownloadError


def fetch_in_child(checkpoint: HubCheckpoint, store: Store, on_progress: OnProgress | None) -> Path:
    """An exception from `on_progress` cancels."""
    path: Path = run_in_child(
        f"fetched {checkpoint}",
        "foredraft.catalog.fetch_job:run",
        checkpoint,
        store,
        limits=Limits(),
        on_message=on_progress or (lambda _: None),
        fails_as=DownloadError,
    )
    return path
