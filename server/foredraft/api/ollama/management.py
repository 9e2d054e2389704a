"""/api/pull, /api/blobs, /api/create, /api/copy and /api/delete."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from foredraft.api.http.body import UPLOADS, body_pieces
from foredraft.api.http.call import Call
from foredraft.api.http.sse import json_response
from foredraft.api.management.changes import apply_changes, change_lock, download_progress
from foredraft.api.management.checkpoints import ModelName
from foredraft.api.management.downloads import Download
from foredraft.api.management.models import delete_model
from foredraft.api.management.pull import start_pull
from foredraft.api.ollama.request import NamedModel, model_id, own_aliases
from foredraft.api.ollama.writer import json_lines
from foredraft.api.services import Services
from foredraft.api.serving.fields import Body, Json, refused
from foredraft.catalog.catalog import Catalog, Entry
from foredraft.catalog.files.uploads import receiving
from foredraft.catalog.formats.modelfile import Modelfile, parse_modelfile
from foredraft.catalog.imports import Import, import_modelfile
from foredraft.catalog.recipe_folders import as_recipe_error
from foredraft.contracts.errors import (
    InvalidRequestError,
    NotDownloadedError,
    OverloadedError,
    UnknownModelError,
)

router = APIRouter(tags=["Ollama"])

_VERBS = {"download": "pulling", "convert": "converting", "quantize": "quantizing"}
_NO_REGISTRY = "Ollama's registry is not read: name hf.co/ORG/REPO:QUANT, or pull with Ollama."


class ModelRequest(NamedModel):
    model: ModelName
    stream: bool | None = True


class CreateRequest(ModelRequest):
    base: str | None = Field(None, alias="from", max_length=512)
    system: str | None = None
    parameters: Json | None = None
    modelfile: str | None = Field(None, description="Older clients' form of the other fields.")
    template: Any = Field(None, description="Left out: the GGUF's own template is used.")
    messages: Any = Field(None, description="Left out.")
    files: dict[str, str] | None = Field(
        None, max_length=2, description="The digests of a model and its projector, by any names."
    )
    adapters: dict[str, str] | None = Field(None, max_length=16, description="As `files`.")
    quantize: Any = refused("Name a quantization of the base: hf.co/ORG/REPO:QUANT")

    def read(self, catalog: Catalog) -> Modelfile:
        """Blocks."""
        if self.modelfile and not (self.base or self.files):
            with as_recipe_error("modelfile"):
                given = parse_modelfile(self.modelfile)
        else:
            bases = (self.base,) if self.base else ()
            unread = bool(self.template), bool(self.messages)
            given = Modelfile(bases, self.parameters or {}, self.system, (), *unread)
        if len(given.bases) + bool(self.files) != 1:
            raise InvalidRequestError("Either 'from' or 'files' must name one model.", "from")
        files, adapters = _uploads(catalog, self.files), _uploads(catalog, self.adapters)
        return replace(given, bases=files or given.bases, adapters=adapters or given.adapters)


def _uploads(catalog: Catalog, digests: dict[str, str] | None) -> tuple[str, ...]:
    return tuple(str(_uploaded(catalog, digest)) for digest in (digests or {}).values())


def _uploaded(catalog: Catalog, digest: str) -> Path:
    if not (path := catalog.upload_path(digest)).is_file():
        raise UnknownModelError(f"No file has the digest {digest}. Send it to {UPLOADS} first.")
    return path


class CopyRequest(Body):
    source: ModelName
    destination: ModelName


@router.post("/api/pull")
async def pull(request: Request, body: ModelRequest) -> Response:
    """Any key may pull a model that is already there, as Home Assistant does."""
    services, name = Services.of(request), await model_id(request, body.model)
    is_there = False
    try:
        recipe = await services.pool.recipe(name, any_name="/" not in name)
        name = recipe.model_name
        is_there = await asyncio.to_thread(services.catalog.is_downloaded, recipe)
    except UnknownModelError:
        pass
    download = None
    if Call.of(request.scope).caller.is_admin or not is_there:
        try:
            download, _ = await start_pull(request, name, {})
        except UnknownModelError as error:
            raise UnknownModelError(f"{error} {_NO_REGISTRY}") from None
    return await _respond(body, _progress(request, download))


@router.head(UPLOADS + "{digest}")
async def find_blob(request: Request, digest: str) -> Response:
    await asyncio.to_thread(_uploaded, Services.of(request).catalog, digest)
    return Response()


@router.post(UPLOADS + "{digest}", status_code=201)
async def upload_blob(request: Request, digest: str) -> Response:
    """The body is a GGUF. Until a recipe names it, it is listed as a model of its own."""
    services = Services.of(request)
    settings, path = services.settings, services.catalog.upload_path(digest)
    Call.of(request.scope).manage("upload", path.name)
    if await asyncio.to_thread(path.is_file):
        return Response()
    limit = int(settings.max_upload_gb * 2**30), "--max-upload-gb", settings.client_timeout
    with ExitStack() as stack:
        write = stack.enter_context(receiving(path))
        async for piece in body_pieces(request.scope, request.receive, *limit):
            if services.phase == "draining":
                raise OverloadedError("The server is shutting down.")
            await asyncio.to_thread(write, piece)
        await asyncio.to_thread(stack.pop_all().close)
    return Response(status_code=201)


@router.post("/api/create")
async def create(request: Request, body: CreateRequest) -> Response:
    """Saves a recipe: that of `from` or of the `files`, with this system message and parameters."""
    services, name = Services.of(request), await _new_name(request, body.model)
    catalog = services.catalog
    modelfile = await asyncio.to_thread(body.read, catalog)
    if body.files:
        with as_recipe_error("files"):
            new = await asyncio.to_thread(import_modelfile, name, modelfile, Path(), catalog)
    else:
        new = Import(name, await _base(request, modelfile.bases[0]), modelfile.settings())
    call = Call.of(request.scope)
    call.manage("create", name)
    call.notes += modelfile.warnings()

    async def steps() -> AsyncGenerator[Json, None]:
        async for each in _progress(request, services.downloads.start(new.base.recipe)):
            yield each
        await _save(request, name, new.base, new.changes)
        for warning in modelfile.warnings():
            yield {"status": f"warning: {warning}"}

    return await _respond(body, steps())


@router.post("/api/copy")
async def copy(request: Request, body: CopyRequest) -> Response:
    """Saves the source's recipe under another name. The two share their files."""
    services, name = Services.of(request), await _new_name(request, body.destination)
    source = services.pool.canonical(await model_id(request, body.source))
    base = await asyncio.to_thread(services.catalog.find, source)
    if not await asyncio.to_thread(services.catalog.is_downloaded, base.recipe):
        raise NotDownloadedError(f"Model '{base.id}' is not downloaded. Pull it first.")
    Call.of(request.scope).manage("copy", name)
    await _save(request, name, base, {})
    return Response()


@router.delete("/api/delete")
async def delete(request: Request, body: ModelRequest) -> Response:
    """Of an alias, which /api/tags lists like a model, only the name goes."""
    services = Services.of(request)
    name = services.pool.canonical(await model_id(request, body.model))
    entry = await asyncio.to_thread(services.catalog.get, name)
    if entry and name.lower() in {each.lower() for each in own_aliases(entry)} - {entry.id.lower()}:
        others = [each for each in entry.recipe.aliases if each.lower() != name.lower()]
        Call.of(request.scope).manage("delete", name)
        await apply_changes(request, entry.id, {"aliases": others}, load=False, save=True)
    else:
        await delete_model(request, name)
    return Response()


async def _base(request: Request, given: str) -> Entry:
    services = Services.of(request)
    name = services.pool.canonical(await model_id(request, given))
    try:
        return await asyncio.to_thread(services.catalog.resolve_remote, name)
    except UnknownModelError as error:
        raise UnknownModelError(f"{error} {_NO_REGISTRY}") from None


async def _new_name(request: Request, given: str) -> str:
    """As in Ollama, a model of that name is replaced."""
    name = await model_id(request, given)
    entry = await asyncio.to_thread(Services.of(request).catalog.get, name)
    if entry is None or entry.id.lower().removesuffix(":latest") != name.lower():
        return name
    if entry.origin == "argument":
        raise InvalidRequestError(f"'{entry.id}' is named on the server's command line.")
    return entry.id


async def _save(request: Request, name: str, base: Entry, changes: Json) -> None:
    services = Services.of(request)
    catalog = services.catalog
    async with change_lock(name):
        old = await asyncio.to_thread(catalog.get, name)
        if old and old.id == name and old.recipe.aliases:
            changes = changes | {"aliases": list(old.recipe.aliases)}
        await asyncio.to_thread(catalog.add, name, base, changes, overwrite=True, is_remote=True)
        await services.pool.unload(name)
        if old:
            await asyncio.to_thread(catalog.discard_uploads, old.recipe)


async def _progress(request: Request, download: Download | None) -> AsyncGenerator[Json, None]:
    if download is None:
        return
    async for each in download_progress(request, download):
        status = f"{_VERBS[each.stage]} {each.name}"
        # Clients keep one bar for each digest.
        digest = f"sha256:{hashlib.sha256(status.encode()).hexdigest()}"
        counts = {"digest": digest, "total": each.total, "completed": each.done}
        yield {"status": status} | (counts if each.stage != "quantize" and each.total else {})


async def _respond(body: ModelRequest, steps: AsyncGenerator[Json, None]) -> Response:
    last: Json = {"status": "pulling manifest"}

    async def statuses() -> AsyncGenerator[Json, None]:
        nonlocal last
        async for last in steps:
            yield last
        yield {"status": "success"}

    if body.stream is not False:
        return json_lines(statuses(), lambda: last)
    warnings = [each["status"] async for each in steps if each["status"].startswith("warning")]
    return json_response({"status": "success"} | ({"warnings": warnings} if warnings else {}))
