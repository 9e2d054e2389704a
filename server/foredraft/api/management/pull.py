"""POST /v1/pull, and /v1/downloads."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from foredraft.api.http.call import Call
from foredraft.api.http.faults import Fault
from foredraft.api.http.sse import EventStream, event
from foredraft.api.management.changes import (
    download_progress,
    find_wanted,
    success,
    wait_for_download,
)
from foredraft.api.management.checkpoints import ModelName
from foredraft.api.management.downloads import Download, described_progress
from foredraft.api.services import Services
from foredraft.api.serving.fields import Body, Items, Json
from foredraft.catalog.catalog import Catalog, Entry
from foredraft.contracts.errors import InvalidRequestError, UnknownModelError

router = APIRouter(tags=["Management"])


class PullRequest(Body):
    model_name: ModelName | None = Field(
        None, description="A recipe, a checkpoint, or the name to give `checkpoint`."
    )
    checkpoint: ModelName | None = Field(
        None, description="Without `model_name`, its file is downloaded and no recipe is made."
    )
    checkpoints: Json | None = None
    labels: Items[str] | None = None
    recipe_options: Json | None = None
    sampling: Json | None = None
    speculative_config: Json | None = None
    save: bool = Field(True, description="False makes no recipe of a new model.")
    stream: bool = False
    wait: bool = Field(True, description="False answers at once, and /v1/downloads has the rest.")


class DownloadControl(Body):
    model_name: ModelName
    action: Literal["pause", "cancel"] = Field(description="Only `cancel` deletes what has come.")


@router.post("/v1/pull")
async def pull(request: Request, body: PullRequest) -> Response:
    """Downloads a model. A new one is saved as a recipe once its files are whole."""
    if body.model_name is not None:
        changes = body.model_dump(
            exclude={"model_name", "save", "stream", "wait"}, exclude_none=True
        )
        download, is_new = await start_pull(request, body.model_name, changes, save=body.save)
    elif body.checkpoint is not None:
        services = Services.of(request)
        entry = await asyncio.to_thread(services.catalog.remote_checkpoint, body.checkpoint)
        Call.of(request.scope).manage("pull", body.checkpoint)
        download, is_new = services.downloads.start(entry.recipe, main_only=True), False
    else:
        raise InvalidRequestError("'model_name' is required.", "model_name")
    pulled = {"model_name": download.name if body.model_name else body.checkpoint, "is_new": is_new}
    if body.stream:
        return EventStream(_events(request, pulled, download), on_error=_error_event)
    if not body.wait:
        return JSONResponse(success(f"Downloading model: {download.name}", **pulled))
    await wait_for_download(request, download)
    return JSONResponse(success(f"Installed model: {download.name}", **pulled))


@router.get("/v1/downloads")
async def list_downloads(request: Request) -> Json:
    """Those that run, those that failed, and those whose files lie unfinished on disk."""
    services = Services.of(request)
    catalog, listed = services.catalog, services.downloads.listed()

    def unfinished() -> list[Json | None]:
        entries = catalog.entries(each.recipe for each in listed.values() if not each.error)
        return [incomplete(catalog, each) for each in entries if each.id not in listed]

    data = [each.described() for each in listed.values()]
    data += filter(None, await asyncio.to_thread(unfinished))
    return {"object": "list", "data": data, "setup": catalog.download_setup}


@router.post("/v1/downloads/control")
async def control_download(request: Request, body: DownloadControl) -> Json:
    """Stops a download. Pulling a paused one again goes on from where it stopped."""
    services = Services.of(request)
    catalog, downloads = services.catalog, services.downloads
    name = services.pool.canonical(body.model_name)
    Call.of(request.scope).manage(body.action, name)
    if not await downloads.stop(name, body.action):
        entry = await asyncio.to_thread(catalog.find, name)
        was_running = await downloads.stop(entry.id, body.action)
        size = await asyncio.to_thread(catalog.unfinished_bytes, entry.recipe)
        if not was_running and size is None:
            raise UnknownModelError(f"The model '{entry.id}' is not being downloaded.")
        if body.action == "cancel":
            await downloads.discard(entry.recipe)
    return success(f"{'Paused' if body.action == 'pause' else 'Cancelled'} download: {name}")


async def start_pull(
    request: Request, name: str, changes: Json, *, save: bool = True
) -> tuple[Download, bool]:
    """`name` is as for `find_wanted`. Also says whether a new recipe will be saved."""
    services = Services.of(request)
    catalog = services.catalog
    # With a checkpoint, the name is one to give, and `default` is refused as that.
    if not changes.keys() & {"checkpoint", "checkpoints"}:
        name = services.pool.canonical(name)
    Call.of(request.scope).manage("pull", name)
    await asyncio.to_thread(catalog.unhide, name)
    wanted = await asyncio.to_thread(find_wanted, catalog, name, changes)
    download = services.downloads.start(wanted.recipe)
    if is_new := wanted.is_new and save:
        download.document = wanted.changes
    return download, is_new


def incomplete(catalog: Catalog, entry: Entry) -> Json | None:
    """A download that was paused or killed, or that another process is running."""
    if (size := catalog.unfinished_bytes(entry.recipe)) is None:
        return None
    return {
        "model_name": entry.id,
        "checkpoint": entry.recipe.checkpoints.main,
        "status": "incomplete",
        "bytes_downloaded": size,
    }


async def _events(
    request: Request, pulled: Json, download: Download
) -> AsyncGenerator[bytes, None]:
    # A repository's listing stays in the fetching process, so files are counted as they appear.
    files: dict[str, int] = {}
    async for progress in download_progress(request, download):
        index = files.setdefault(progress.name, len(files) + 1)
        counts = {"file_index": index, "total_files": len(files)}
        yield event(described_progress(progress) | counts, "progress")
    counts = {"file_index": len(files), "total_files": len(files)}
    yield event({**pulled, **counts, "percent": 100}, "complete")


def _error_event(fault: Fault) -> bytes:
    return event({"error": fault.message, "code": fault.code}, "error")
