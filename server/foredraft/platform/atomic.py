"""Puts a file in place so that a kill or a power cut leaves the old one or the new one."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SUFFIX = ".partial"


@contextmanager
def atomic_write(destination: Path, *, mode: int = 0o644, durable: bool = True) -> Iterator[Path]:
    """Yields an empty file, `.NAME.RANDOM.partial`, which replaces `destination` unless it raises.

    Without `durable` nothing is synced, so a power cut may tear the file: give it a checksum.
    """
    partial = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}{SUFFIX}")
    partial.touch(mode, exist_ok=False)
    try:
        yield partial
        if durable:
            publish(partial, destination)
        else:
            partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(destination: Path, data: bytes, *, private: bool = False) -> None:
    """Makes its folder. Unless only the user may read it, it keeps the old file's permissions."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(destination, mode=0o600 if private else 0o644) as partial:
        partial.write_bytes(data)
        if destination.exists() and not private:
            partial.chmod(destination.stat().st_mode)


def publish(finished: Path, destination: Path) -> None:
    """Both paths must be on one file system."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(destination)
    # Windows cannot open a folder, and journals renames.
    if sys.platform != "win32":
        descriptor = os.open(destination.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
