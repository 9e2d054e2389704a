"""Serves the web UI's files, and typesets the code and the formulas that it shows."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Response
from pydantic import Field

from foredraft.api.serving.fields import Body
from foredraft.chat import markup
from foredraft.children.pool import SandboxPool, StoppedError
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.files import bundled_folder

router = APIRouter(include_in_schema=False)

# Named here since `mimetypes` reads the system's tables, which may call a module plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed to make one, the browser refuses every string given as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}
# A lexer's regular expressions can take any time on some texts.
_TYPESET_SECONDS = 2
# Apart from those that prepare requests, so that opening a long chat holds up none.
_THREAD, _SANDBOX = ThreadPoolExecutor(1, "typeset"), SandboxPool(limit=1)


class Code(Body):
    code: Annotated[str, Field(max_length=100_000)]
    language: Annotated[str, Field(max_length=64)]


class Formula(Body):
    tex: Annotated[str, Field(max_length=10_000)]
    display: bool = False


def _files(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.rglob("*") if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(folder).as_posix(): path for path in found}


# A request only picks from this table, so it cannot name any other path.
_FILES = _files(bundled_folder("webui"))


@router.api_route("/ui/{name:path}", methods=["GET", "HEAD"])
def ui_file(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404, "The web UI has no such file.")
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return ui_file("index.html")


@router.get("/favicon.ico")
def icon() -> Response:
    return ui_file("icon.svg")


@router.post("/v1/ui/highlight")
async def highlight(body: Code) -> Any:
    return await _typeset(markup.highlighted, body.code, body.language)


@router.post("/v1/ui/mathml")
async def mathml(body: Formula) -> Any:
    return await _typeset(markup.mathml, body.tex, body.display)


async def _typeset(function: Callable[..., Any], *arguments: object) -> Any:
    work = partial(_SANDBOX.run, function, *arguments, seconds=_TYPESET_SECONDS)
    try:
        return await asyncio.get_running_loop().run_in_executor(_THREAD, work)
    except StoppedError as error:
        raise InvalidRequestError(f"The text cannot be typeset: {error}.") from None
