"""`foredraft run`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from foredraft.cli.llamacpp_flags import check_flags_have_a_server, typed_words
from foredraft.cli.models import ApiKey, RecipeFolders
from foredraft.cli.remote import Url
from foredraft.contracts.errors import ForedraftError, InvalidRequestError, UnknownModelError
from foredraft.contracts.files import decode_text

if TYPE_CHECKING:
    from foredraft.bench.client import Server


def run(
    context: typer.Context,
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
    from foredraft.cli.terminal_chat import Chat

    question = " ".join(prompt) if prompt else _piped()
    with _serving(context, model, url, api_key, recipes or ()) as (client, name):
        chat = Chat(client, name, system)
        if question is None:
            chat.converse()
        else:
            chat.ask(question)


def _piped() -> str | None:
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
    context: typer.Context,
    model: str,
    url: str | None,
    api_key: str | None,
    folders: Sequence[Path],
) -> Iterator[tuple["Server", str]]:
    from foredraft.cli.agents.endpoints import own_server
    from foredraft.cli.client import found_server

    flags = typed_words(context)
    check_flags_have_a_server(flags, url)
    client = None if flags else found_server(url, api_key)
    if client and (name := model if url else _name_at(client, model, folders)):
        # Any other key has its model loaded by its first request.
        if client.get("/stats?recent=0").get("key", {}).get("admin", True):
            name = client.post("/load", {"model_name": name})["model"]["model_name"]
        yield client, name
        return
    with own_server(context, model, folders) as server:
        yield server, "default"


def _name_at(client: "Server", model: str, folders: Sequence[Path]) -> str | None:
    """Shows the progress of what this machine's server would fetch in silence.

    None for a file or a --recipes recipe that the server does not have.
    """
    from foredraft.catalog.catalog import Catalog
    from foredraft.cli.download import download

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
    download(catalog, entry, client)
    return entry.id
