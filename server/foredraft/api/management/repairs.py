"""Stops calling a model failed once its recipe or one of its files has changed."""

import asyncio
import contextlib

from foredraft.api.management.files import checkpoints_of
from foredraft.api.management.naming import known
from foredraft.api.services import Services
from foredraft.catalog.catalog import Catalog


async def clear_stale_failures(services: Services) -> None:
    pool = services.pool
    for status in pool.statuses():
        if status.state != "failed" or status.failed_at is None:
            continue
        changed_at = await asyncio.to_thread(_changed_at, services.catalog, status.name)
        # A load may have begun while the disk was read.
        if changed_at > status.failed_at and pool.status(status.name).state == "failed":
            await pool.unload(status.name)


def _changed_at(catalog: Catalog, name: str) -> float:
    if (entry := known(catalog, name)) is None:
        return 0.0
    latest = 0.0
    paths = [entry.path, *map(catalog.locate_checkpoint, checkpoints_of(entry.recipe))]
    for path in filter(None, paths):
        with contextlib.suppress(OSError):
            # A file that is moved into place keeps its mtime. On Windows, ctime is its birth.
            status = path.stat()
            latest = max(latest, status.st_mtime, status.st_ctime)
    return latest
