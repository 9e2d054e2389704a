"""Downloads a model for a command, in the running server if that can do it."""

import typer

from foredraft.bench.client import Server
from foredraft.catalog.catalog import Catalog, Entry
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.cli.progress import progress_bars
from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.model import ModelSpec


def download(catalog: Catalog, entry: Entry, client: Server | None) -> ModelSpec:
    """The server's download outlasts the command, and shows in `foredraft ps` and the web UI."""
    with progress_bars() as show:
        if client is not None:
            if obstacle := _obstacle(catalog, entry, client):
                typer.echo(f"This command downloads by itself, since {obstacle}", err=True)
            else:
                _follow(client, entry.id, show)
        return catalog.fetch(entry.recipe, show)


def _obstacle(catalog: Catalog, entry: Entry, client: Server) -> str | None:
    if entry.path and entry.origin in ("argument", "folder"):
        return f"the running server may not know {entry.path}."
    try:
        setup = client.get("/downloads").get("setup")
    except ForedraftError as error:
        return str(error)
    if setup != catalog.download_setup:
        return "the running server has other folders or other Hugging Face settings."
    return None


def _follow(client: Server, name: str, show: OnProgress) -> None:
    try:
        for event in client.events("/pull", {"model_name": name, "save": False}):
            if "stage" in event:
                show(Progress(event["stage"], event["file"], event["done"], event["total"]))
    except KeyboardInterrupt:
        typer.echo(f"The server goes on with it. `foredraft stop {name}` pauses it.", err=True)
        raise
