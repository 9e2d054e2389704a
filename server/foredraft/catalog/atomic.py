"""Puts a file in place so that a kill or a power cut leaves the old one or the new one."""

import os
import tempfile
from pathlib import Path

from foredraft import platform


def publish(finished: Path, destination: Path) -> None:
    """Both paths must be on one file system."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(destination)
    platform.sync_folder(destination.parent)


def write_atomically(destination: Path, data: bytes) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=destination.parent, prefix=".", suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        partial.chmod(destination.stat().st_mode if destination.exists() else 0o644)
        publish(partial, destination)
    finally:
        partial.unlink(missing_ok=True)


def scratch_folder(destination: Path) -> Path:
    """Where this process builds `destination`. The dot hides it from the list of models."""
    return destination.with_name(f".{destination.stem}.{os.getpid()}.partial")
