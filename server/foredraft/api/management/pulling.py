"""POST /v1/pull."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from foredraft.api.http.call import Call
from foredraft.api.http.faults import Fault
from foredraft.api.http.sse import EventStream, event
from foredraft.api.management.download import Fetch, download, progress_of
from foredraft.api.management.draft_check import refuse_unfit_files
from foredraft.api.management.naming import Json, ModelName, find_wanted, success
from foredraft.api.services import Services
from foredraft.api.serving.fields import Body, Items
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.contracts.errors import InvalidRequestError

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
    stream: bool = False


@router.post("/v1/pull")
async def pull(request: Request, body: PullRequest) -> Response:
    """Downloads a model. A new one is saved as a recipe once its files are whole."""
    pulled, fetch = await asyncio.to_thread(_plan, Services.of(request), body)
    Call.of(request.scope).manage("pull", pulled["model_name"])
    if body.stream:
        return EventStream(_events(request, pulled, fetch), on_error=_error_event)
    await download(request, fetch)
    return JSONResponse(success(f"Installed model: {pulled['model_name']}", **pulled))


def _plan(services: Services, body: PullRequest) -> tuple[Json, Fetch]:
    catalog = services.catalog
    if body.model_name is None:
        if body.checkpoint is None:
            raise InvalidRequestError("'model_name' is required.", "model_name")
        catalog.check_remote_checkpoint(body.checkpoint)
        pulled = {"model_name": body.checkpoint, "is_new": False}
        return pulled, partial(catalog.fetch_checkpoint, body.checkpoint)
    changes = body.model_dump(exclude={"model_name", "stream"}, exclude_none=True)
    # With a checkpoint, the name is one to give, and `default` is refused as that.
    is_naming = changes.keys() & {"checkpoint", "checkpoints"}
    name = body.model_name if is_naming else services.pool.canonical(body.model_name)
    wanted = find_wanted(catalog, name, changes)

    def fetch(on_progress: OnProgress) -> None:
        spec = catalog.fetch(wanted.recipe, on_progress)
        if wanted.is_new:
            refuse_unfit_files(spec)
            catalog.save(wanted.name, wanted.changes)

    return {"model_name": wanted.name, "is_new": wanted.is_new}, fetch


async def _events(request: Request, pulled: Json, fetch: Fetch) -> AsyncGenerator[bytes, None]:
    # A repository's listing stays in the fetching process, so files are counted as they appear.
    files: dict[str, int] = {}
    async with contextlib.aclosing(progress_of(request, fetch)) as reports:
        async for progress in reports:
            index = files.setdefault(progress.name, len(files) + 1)
            counts = {"file_index": index, "total_files": len(files)}
            yield event(_described(progress) | counts, "progress")
    counts = {"file_index": len(files), "total_files": len(files)}
    yield event({**pulled, **counts, "percent": 100}, "complete")


def _described(progress: Progress) -> Json:
    in_bytes = progress.stage != "quantize"
    return {
        "stage": progress.stage,
        "file": progress.name,
        "bytes_downloaded": progress.done if in_bytes else 0,
        "bytes_total": progress.total if in_bytes else 0,
        "percent": 100 * progress.done // progress.total if progress.total else 0,
    }


def _error_event(fault: Fault) -> bytes:
    return event({"error": fault.message, "code": fault.code}, "error")
