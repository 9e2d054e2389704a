"""What the child process behind a fetch does."""

import contextlib
import errno
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

from filelock import FileLock

from foredraft.catalog.checkpoint import HubCheckpoint, is_gguf
from foredraft.catalog.files.store import Store, scratch_folder
from foredraft.catalog.hub import Repository, UnavailableError
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.children.protocol import cleanups, frame
from foredraft.contracts.errors import DownloadError

_REPORT_SECONDS = 0.1


def fetch(checkpoint: HubCheckpoint, store: Store, on_progress: OnProgress) -> Path:
    """Takes a published GGUF if there is one, and otherwise converts the safetensors."""
    own = Repository.open(checkpoint.repo, store, on_progress)
    if names := checkpoint.select(own.files):
        return own.download_gguf(names)
    published = [f"{own.name}:{name}" for name in own.files if is_gguf(name)]
    for name in checkpoint.repos[1:]:
        try:
            sibling = Repository.open(name, store, on_progress)
            if names := checkpoint.select(sibling.files):
                return sibling.download_gguf(names)
        except UnavailableError:
            continue
        published += [f"{sibling.name}:{name}" for name in sibling.files if is_gguf(name)]
    offer = f" Published: {', '.join(published[:30])}." if published else ""
    if checkpoint.file or not any(name.endswith(".safetensors") for name in own.files):
        wanted = checkpoint.file or f"{checkpoint.converted_quant} GGUF"
        raise DownloadError(f"{checkpoint.repo} has no {wanted}.{offer}")

    from foredraft.catalog.conversion.pipeline import convert

    destination = store.converted_path(checkpoint)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(destination.with_name(f".{destination.stem}.lock")):
        if not destination.is_file():
            convert(own, checkpoint.converted_quant, destination, on_progress)
    return destination


def describe(error: OSError, checkpoint: HubCheckpoint, store: Store) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"Cannot fetch {checkpoint}: the disk is full. Free space under {store.hub_cache} "
            f"and {store.models}, or move them with HF_HOME and FOREDRAFT_HOME."
        )
    return f"Cannot fetch {checkpoint}: {error}"


def run(parent: socket.socket, checkpoint: HubCheckpoint, store: Store) -> Path:
    """The parent cancels in answer to a report, so even a stalled transfer goes on sending them."""
    latest: Progress | None = None
    ended, sending = threading.Event(), threading.Lock()

    def send() -> None:
        with sending, contextlib.suppress(ConnectionError):
            if latest:
                parent.sendall(frame(latest))

    def report(progress: Progress) -> None:
        nonlocal latest
        latest = progress
        if progress.done in (0, progress.total):
            send()

    def repeat() -> None:
        while not ended.wait(_REPORT_SECONDS):
            send()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    scratch = scratch_folder(store.converted_path(checkpoint))
    cleanups.callback(shutil.rmtree, scratch, ignore_errors=True)
    threading.Thread(target=repeat, daemon=True).start()
    try:
        return fetch(checkpoint, store, report)
    except OSError as error:
        raise DownloadError(describe(error, checkpoint, store)) from None
    finally:
        ended.set()
