"""Runs a download or conversion in a child process, so that its memory all comes back."""

import json
import subprocess
import sys
from pathlib import Path

from foredraft import platform
from foredraft.catalog.checkpoint import HubCheckpoint
from foredraft.catalog.files.store import Store
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.contracts.errors import DownloadError


def fetch_in_child(checkpoint: HubCheckpoint, store: Store, on_progress: OnProgress | None) -> Path:
    """An exception from `on_progress` cancels: the child stops once its stdin closes."""
    job = [sys.executable, "-P", "-m", "foredraft.catalog.fetch_job"]
    arguments = [str(checkpoint), str(store.models), str(store.hub_cache)]
    outcome: dict[str, str] = {}
    with subprocess.Popen(
        [*job, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **platform.detached()
    ) as child:
        assert child.stdout is not None
        for line in child.stdout:
            message = json.loads(line)
            if "stage" not in message:
                outcome = message
            elif on_progress is not None:
                on_progress(Progress(**message))
    if "path" in outcome:
        return Path(outcome["path"])
    if "error" in outcome:
        raise DownloadError(outcome["error"])
    ending = platform.describe_ending(child.returncode)
    if child.returncode < 0:
        ending += ", as happens when memory runs out"
    raise DownloadError(f"Cannot fetch {checkpoint}: the process {ending}.")
