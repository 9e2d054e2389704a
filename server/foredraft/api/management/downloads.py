"""The server's downloads. Each outlives the request that began it. Use them from the event loop."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from foredraft.catalog.catalog import Catalog
from foredraft.catalog.files.model_files import named_checkpoints
from foredraft.catalog.progress import Progress
from foredraft.contracts.errors import DownloadCancelledError, DownloadError, ForedraftError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.workers.preflight import refuse_unfit_files

_log = logging.getLogger("foredraft.downloads")

# A paused download keeps its files, so that the next pull goes on from there.
Stop = Literal["pause", "cancel"]

_POLL_SECONDS = 0.1
_FAILURES_KEPT = 100


@dataclass(eq=False)
class Download:
    recipe: Recipe
    # Without the head and the projector that are published beside it.
    main_only: bool
    started_at: float = field(default_factory=time.time)
    # The latest report on each file and stage. The fetching thread replaces it whole.
    reports: dict[tuple[str, str], Progress] = field(default_factory=dict)
    # A new model's recipe, which is saved once its files are whole.
    document: dict[str, Any] | None = None
    stop: Stop | None = None
    error: Exception | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> str:
        return self.recipe.model_name

    def described(self) -> dict[str, Any]:
        reports = list(self.reports.values())
        return {
            "model_name": self.name,
            "checkpoint": self.recipe.checkpoints.main,
            "status": "error" if self.error else "downloading",
            "error": str(self.error) if self.error else None,
            "started_at": self.started_at,
            **described_progress(reports[-1] if reports else Progress("download", "", 0, 0)),
        }

    async def progress(self) -> AsyncGenerator[list[Progress], None]:
        """The new reports, at once and then often, even if there are none. Raises as it does."""
        yield []
        seen: dict[tuple[str, str], Progress] = {}
        has_ended = False
        while not has_ended:
            with contextlib.suppress(TimeoutError):
                has_ended = await asyncio.wait_for(self.ended.wait(), _POLL_SECONDS)
            before, seen = seen, self.reports
            yield [report for key, report in seen.items() if before.get(key) != report]
        if self.error:
            raise self.error

    def raise_if_stopped(self) -> None:
        if self.stop:
            raise DownloadCancelledError(f"The download of {self.name} was stopped.")

    def on_progress(self, progress: Progress) -> None:
        self.raise_if_stopped()
        self.reports = self.reports | {(progress.stage, progress.name): progress}


def described_progress(progress: Progress) -> dict[str, Any]:
    in_bytes = progress.stage != "quantize"
    return {
        "stage": progress.stage,
        "file": progress.name,
        "bytes_downloaded": progress.done if in_bytes else 0,
        "bytes_total": progress.total if in_bytes else 0,
        "done": progress.done,
        "total": progress.total,
        "percent": 100 * progress.done // progress.total if progress.total else 0,
    }


class Downloads:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._running: dict[Download, asyncio.Task[None]] = {}
        # Kept until the next try, since whoever began it may have left.
        self._failed: dict[str, Download] = {}

    def listed(self) -> dict[str, Download]:
        """By model, those that run and those that failed."""
        return self._failed | {each.name: each for each in self._running}

    def start(self, recipe: Recipe, *, main_only: bool = False) -> Download:
        """Fetches what the recipe lacks, or joins the download that already does."""
        for each in self._running:
            if (each.recipe, each.main_only, each.stop) == (recipe, main_only, None):
                return each
        self._failed.pop(recipe.model_name, None)
        download = Download(recipe, main_only)
        self._running[download] = asyncio.create_task(self._run(download))
        return download

    async def stop(self, name: str, how: Stop) -> bool:
        """Waits until it has stopped, and forgets a failure. False if there was neither."""
        stopping = [each for each in self._running if each.name == name]
        for each in stopping:
            each.stop = how
        for each in stopping:
            await each.ended.wait()
        failed = self._failed.pop(name, None)
        if how == "cancel":
            for each in filter(None, [*stopping, failed]):
                await self.discard(each.recipe)
        return bool(stopping or failed)

    async def discard(self, recipe: Recipe) -> None:
        """Deletes its unfinished files, but for those that a running download is writing."""
        busy = {name for each in self._running for name in named_checkpoints(each.recipe)}
        await asyncio.to_thread(self._catalog.discard_unfinished, recipe, busy)

    async def _run(self, download: Download) -> None:
        try:
            spec = await self._fetch(download)
            if download.document:
                await asyncio.to_thread(refuse_unfit_files, spec)
                download.raise_if_stopped()
                await asyncio.to_thread(self._catalog.save, download.name, download.document)
        except Exception as error:
            download.error = error
            # A damaged file that was on disk all along is no failed download. But a new model has
            # no status that could tell of it.
            is_told = download.document or download.reports or isinstance(error, DownloadError)
            if is_told and not download.stop:
                unforeseen = not isinstance(error, ForedraftError)
                _log.warning("Cannot fetch %s: %s", download.name, error, exc_info=unforeseen)
                kept = list(self._failed.items())[1 - _FAILURES_KEPT :]
                self._failed = dict(kept) | {download.name: download}
        finally:
            # This task is cancelled as the server exits, and the thread must then end too.
            download.stop = download.stop or "pause"
            del self._running[download]
            download.ended.set()

    async def _fetch(self, download: Download) -> ModelSpec:
        catalog, recipe, outcome = self._catalog, download.recipe, Future[ModelSpec]()

        def fetch() -> None:
            try:
                if download.main_only:
                    path = catalog.fetch_checkpoint(recipe.checkpoints.main, download.on_progress)
                    outcome.set_result(ModelSpec(recipe, path))
                else:
                    outcome.set_result(catalog.fetch(recipe, download.on_progress))
            except Exception as error:
                outcome.set_exception(error)

        outcome.set_running_or_notify_cancel()
        # In the loop's own pool, long downloads would starve short jobs and hold up the exit.
        threading.Thread(target=fetch, name="download", daemon=True).start()
        return await asyncio.wrap_future(outcome)
