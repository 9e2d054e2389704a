"""The commands ps, stop and rm."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.models import ApiKey, RecipeFolders, print_columns, warn
from foredraft.contracts.errors import ForedraftError

if TYPE_CHECKING:
    from foredraft.bench.client import Server

Url = Annotated[str | None, typer.Option(
    "--url", envvar="FOREDRAFT_URL", metavar="URL", show_default="where `serve` listens",
    help="The running server.",
)]  # fmt: skip


def ps(url: Url = None, api_key: ApiKey = None) -> None:
    """List the models that the running server has loaded or is downloading."""
    from foredraft.cli.client import required_server

    stats = required_server(url, api_key).get("/stats?recent=0")
    models, downloads = stats["models"], stats.get("downloads", ())
    rows = [_row(model) for model in models if model["state"] != "unloaded"]
    for each in downloads:
        state = "failed" if each["error"] else f"downloading {each['percent']}%"
        rows.append((each["model_name"], state, *"-----"))
    print_columns([("NAME", "STATE", "DEVICE", "CONTEXT", "DRAFTERS", "RUNNING", "PID"), *rows])
    warn(f"{each['model_name']}: {each['error']}" for each in downloads if each["error"])
    for model in models:
        notes = model["info"]["degraded"] if model["info"] else filter(None, [model["reason"]])
        warn(f"{model['model_name']}: {note}" for note in notes)


def stop(
    model: Annotated[str, typer.Argument(help="A name from `foredraft ps`.")],
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Unload a model once its requests have ended, or pause its download."""
    from foredraft.cli.client import required_server

    client = required_server(url, api_key)
    if _pause(client, client.get("/stats?recent=0"), model):
        typer.echo(f"Paused the download of {model}. `foredraft pull` goes on with it.")
        return
    unloaded = client.post("/unload", {"model_name": model})["unloaded"]
    typer.echo(f"Unloaded {unloaded[0]}." if unloaded else f"{model} was not loaded.")


def rm(
    model: Annotated[str, typer.Argument(help="A recipe's name, or a checkpoint that was pulled.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    recipes: RecipeFolders = None,
    api_key: ApiKey = None,
) -> None:
    """Remove a recipe and the files fetched for it alone. Another program's model is hidden."""
    from rich.filesize import decimal

    from foredraft.catalog.catalog import Catalog

    catalog = Catalog(recipe_folders=recipes or ())
    removal = catalog.removal(catalog.resolve(model).id)
    if (removal.deleted or removal.hidden) and not dry_run:
        _unload(removal.id, api_key)
        removal = catalog.remove(removal.id)
    for path in removal.deleted:
        typer.echo(f"{'Would delete' if dry_run else 'Deleted'} {path}")
    for sentence in removal.kept:
        typer.echo(sentence)
    if removal.hidden:
        done = "would be hidden" if dry_run else "is hidden"
        typer.echo(f"{removal.id} {done}. `foredraft pull {removal.id}` lists it again.")
    elif not removal.deleted:
        raise ForedraftError(f"There is nothing of {removal.id} for Foredraft to delete.")
    if removal.deleted:
        typer.echo(f"{'It would free' if dry_run else 'Freed'} {decimal(removal.size)}.")


def _unload(name: str, api_key: str | None) -> None:
    """A loaded file's space is not freed, and on Windows it cannot be deleted."""
    from foredraft.cli.client import found_server

    try:
        if client := found_server(None, api_key):
            stats = client.get("/stats?recent=0")
            _pause(client, stats, name)
            if any(model["model_name"] == name for model in stats["models"]):
                client.post("/unload", {"model_name": name})
    except ForedraftError as error:
        warn([f"the running server may still have {name} loaded: {error}"])


def _pause(client: "Server", stats: dict[str, Any], name: str) -> bool:
    downloads = stats.get("downloads", ())
    if is_running := any(each["model_name"] == name and not each["error"] for each in downloads):
        client.post("/downloads/control", {"model_name": name, "action": "pause"})
    return is_running


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    facts = ("-", "-", "-")
    if info := model["info"]:
        facts = (info["device"], str(info["context_size"]), ",".join(info["drafters"]) or "none")
    running, pid = str(model["load"]["running"]), str(model["pid"] or "-")
    return (model["model_name"], model["state"], *facts, running, pid)
