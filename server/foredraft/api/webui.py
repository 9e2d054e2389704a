"""Serves the web UI's files."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

from foredraft.contracts.bundled import bundled_folder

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
