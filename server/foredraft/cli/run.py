"""`foredraft run`."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from foredraft.cli.loaded import ApiKey, Url
from foredraft.cli.models import RecipeFolders, warn
from foredraft.contracts.errors import ForedraftError, InvalidRequestError

if TYPE_CHECKING:
    from foredraft.cli.client import Client

Messages = list[dict[str, str]]

# A terminal would obey these, and a model can be led to write them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(
    model: Annotated[str, typer.Argument(
        help="A recipe's name, a recipe file, a GGUF path or a Hugging Face checkpoint.",
    )],
    prompt: Annotated[list[str] | None, typer.Argument(
        help="Answered once, on stdout. Absent: stdin, or a chat where that is a terminal.",
        show_default=False,
    )] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    recipes: RecipeFolders = None,
) -> None:  # fmt: skip
    """Chat with a model in the terminal, or answer once. Starts a server if none is running."""
    question = " ".join(prompt) if prompt else _piped()
    opening = [{"role": "system", "content": system}] if system else []
    with _serving(model, url, api_key, recipes or ()) as (client, name):
        if question is None:
            _chat(client, name, opening)
        else:
            _answer(client, name, [*opening, {"role": "user", "content": question}], [])


def _piped() -> str | None:
    from foredraft.contracts.text import decode_text

    if sys.stdin.isatty():
        return None
    try:
        text = decode_text(sys.stdin.buffer.read())
    except ValueError as error:
        raise InvalidRequestError(f"The prompt on stdin {error}") from None
    if not text.strip():
        raise InvalidRequestError("There is no prompt. Give one after the model, or on stdin.")
    return text


@contextmanager
def _serving(
    model: str, url: str | None, api_key: str | None, folders: Sequence[Path]
) -> Iterator[tuple["Client", str]]:
    from foredraft.cli.agents.serving import own_server
    from foredraft.cli.client import Client

    client = Client.found(url, api_key)
    if client and (name := model if url else _name_at(client, model, folders)):
        # Any other key has its model loaded by its first request.
        if client.get("/stats?recent=0").get("key", {}).get("admin", True):
            name = client.post("/load", {"model_name": name})["model"]["model_name"]
        yield client, name
        return
    with own_server(model, folders) as server:
        yield Client(server.url, server.api_key), "default"


def _name_at(client: "Client", model: str, folders: Sequence[Path]) -> str | None:
    """Fetches with progress bars what this machine's server would fetch in silence.

    None for a file or a --recipes recipe that the server does not have.
    """
    from foredraft.catalog.catalog import Catalog
    from foredraft.cli.progress import progress_bars
    from foredraft.contracts.errors import UnknownModelError

    catalog = Catalog(recipe_folders=folders)
    try:
        entry = catalog.resolve(model)
    except UnknownModelError:
        return model
    with suppress(ForedraftError):
        card = client.get(f"/recipes/{quote(entry.id, safe='')}")
        is_same = card["checkpoints"]["main"] == entry.recipe.checkpoints.main
        if card["downloaded"] and (is_same or not Path(model).is_file()):
            return entry.id
    if Path(model).is_file() or entry.origin == "folder":
        return None
    with progress_bars() as on_progress:
        catalog.fetch(entry.recipe, on_progress)
    return entry.id


def _chat(client: "Client", name: str, opening: Messages) -> None:
    # Importing it gives `input` line editing and a history. Windows' console has its own.
    with suppress(ImportError):
        __import__("readline")
    typer.echo("Ctrl-C stops a reply, /clear starts over, and /bye or Ctrl-D ends.", err=True)
    history = list(opening)
    while (line := _read_line()) != "/bye":
        if line == "/clear":
            history = list(opening)
        elif line:
            asked, pieces = [*history, {"role": "user", "content": line}], list[str]()
            try:
                typer.secho(_figures(_answer(client, name, asked, pieces)), err=True, dim=True)
            except KeyboardInterrupt:
                typer.echo()
            except ForedraftError as error:
                typer.echo(f"error: {error}", err=True)
            if pieces:
                history = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _read_line() -> str:
    try:
        return input(">>> ").strip()
    except KeyboardInterrupt:
        typer.echo()
        return ""
    except EOFError:
        typer.echo()
        return "/bye"


def _answer(client: "Client", name: str, messages: Messages, pieces: list[str]) -> dict[str, Any]:
    """Prints the reply as it comes, the reasoning on stderr. Gives the last chunk's figures."""
    body = {"model": name, "messages": messages, "stream_options": {"include_usage": True}}
    figures: dict[str, Any] = {}
    ending, reasoning = None, False
    for chunk in client.events("/chat/completions", body):
        figures |= {key: chunk[key] for key in ("timings", "speculation") if chunk.get(key)}
        for choice in chunk["choices"]:
            ending = choice.get("finish_reason") or ending
            if thought := choice["delta"].get("reasoning_content"):
                reasoning = True
                typer.secho(_CONTROLS.sub("", thought), nl=False, err=True, dim=True)
            if text := choice["delta"].get("content"):
                if reasoning and not pieces:
                    typer.echo(err=True)
                pieces.append(text)
                print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
    print(flush=True)
    if ending is None:
        raise ForedraftError("The server stopped before the reply was whole.")
    if ending == "length":
        warn(["the reply was cut off by the token limit or by a full context."])
    return figures


def _figures(figures: dict[str, Any]) -> str:
    timings, speculation = figures.get("timings", {}), figures.get("speculation", {})
    return (
        f"{timings.get('predicted_n', 0)} tokens at {timings.get('predicted_per_second') or 0:.1f} "
        f"a second, {speculation.get('accepted_tokens', 0)} of them from drafts"
    )
