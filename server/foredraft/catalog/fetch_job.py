"""The child process behind a fetch. It writes JSON lines: progress, then a path or an error."""

import errno
import json
import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from foredraft import platform
from foredraft.catalog.checkpoint import HubCheckpoint, is_gguf, parse_checkpoint
from foredraft.catalog.files.store import Store, scratch_folder
from foredraft.catalog.hub import Repository, UnavailableError
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.contracts.errors import DownloadError, ForedraftError

_REPORT_SECONDS = 0.1
_GRACE_SECONDS = 2.0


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


class _Channel:
    """Owns the pipe to the parent. What libraries print goes to stderr instead."""

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        os.dup2(2, 1)
        self._reported = 0.0

    def send(self, message: dict[str, Any]) -> None:
        try:
            os.write(self._pipe, json.dumps(message).encode() + b"\n")
        except BrokenPipeError:
            return

    def report(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.done in (0, progress.total) or now - self._reported > _REPORT_SECONDS:
            self._reported = now
            self.send(asdict(progress))


def _stop_with_parent(scratch: Path) -> None:
    """Stdin closes when the parent cancels or dies."""
    platform.wait_for_stdin_to_close()
    signal.raise_signal(signal.SIGTERM)
    # Native code, while it quantizes or downloads, does not run Python's signal handlers.
    time.sleep(_GRACE_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def describe(error: OSError, checkpoint: HubCheckpoint, store: Store) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"Cannot fetch {checkpoint}: the disk is full. Free space under {store.hub_cache} "
            f"and {store.models}, or move them with HF_HOME and FOREDRAFT_HOME."
        )
    return f"Cannot fetch {checkpoint}: {error}"


def main() -> None:
    checkpoint = parse_checkpoint(sys.argv[1])
    assert isinstance(checkpoint, HubCheckpoint)
    store = Store(Path(sys.argv[2]), Path(sys.argv[3]))
    channel = _Channel()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    scratch = scratch_folder(store.converted_path(checkpoint))
    threading.Thread(target=_stop_with_parent, args=(scratch,), daemon=True).start()
    try:
        channel.send({"path": str(fetch(checkpoint, store, channel.report))})
    except ForedraftError as error:
        channel.send({"error": str(error)})
    except OSError as error:
        channel.send({"error": describe(error, checkpoint, store)})


if __name__ == "__main__":
    main()
