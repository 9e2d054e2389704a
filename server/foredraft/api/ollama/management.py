"""/api/pull, /api/create, /api/copy and /api/delete."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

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
from foredraft.catalog.catalog import Entry
from foredraft.catalog.formats.modelfile import Modelfile, parse_modelfile
from foredraft.catalog.recipe_folders import as_recipe_error
from foredraft.contracts.errors import InvalidRequestError, NotDownloadedError, UnknownModelError

router = APIRouter(tags=["Ollama"])

_VERBS = {"download": "pulling", "convert": "converting", "quantize": "quantizing"}
_NO_REGISTRY = "Ollama's registry is not read: name hf.co/ORG/REPO:QUANT, or pull with Ollama."
_NO_UPLOADS = "Run `foredraft add` on the GGUF or the Modelfile, on the server's machine"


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
    files: Any = refused(_NO_UPLOADS)
    adapters: Any = refused(_NO_UPLOADS)
    quantize: Any = refused("Name a quantization of the base: hf.co/ORG/REPO:QUANT")

    def read(self) -> Modelfile:
        if self.modelfile and not self.base:
            with as_recipe_error("modelfile"):
                given = parse_modelfile(self.modelfile)
        else:
            bases = (self.base,) if self.base else ()
            unread = bool(self.template), bool(self.messages)
            given = Modelfile(bases, self.parameters or {}, self.system, (), *unread)
        if len(given.bases) != 1:
            raise InvalidRequestError("'from' must name one model.", "from")
        return given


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


@router.post("/api/create")
async def create(request: Request, body: CreateRequest) -> Response:
    """Saves a recipe: that of `from`, with this system message and these parameters."""
    services, modelfile = Services.of(request), body.read()
    name, base_name = await _new_name(request, body.model), modelfile.bases[0]
    try:
        base_name = services.pool.canonical(await model_id(request, base_name))
        base = await asyncio.to_thread(services.catalog.resolve_remote, base_name)
    except UnknownModelError as error:
        raise UnknownModelError(f"{error} {_NO_REGISTRY}") from None
    call = Call.of(request.scope)
    call.manage("create", name)
    call.notes += modelfile.warnings()

    async def steps() -> AsyncGenerator[Json, None]:
        async for each in _progress(request, services.downloads.start(base.recipe)):
            yield each
        await _save(request, name, base, modelfile.settings())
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
