"""Finds or starts the server for an agent, and learns its model's id and context size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import typer

from foredraft.bench.child_server import child_server
from foredraft.bench.client import Server
from foredraft.bench.reply import read_reply
from foredraft.catalog.catalog import STARTER, Catalog, Entry
from foredraft.cli.agents.settings import Endpoint
from foredraft.cli.client import NO_KEY
from foredraft.cli.download import download
from foredraft.cli.llamacpp_flags import resolve, typed_words
from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.gguf_header import read_header

_GUESSED_CONTEXT = 32_768


def endpoint_of(server: Server, model: str | None, *, load: bool) -> Endpoint:
    """Only a loaded model knows its context size, which is fitted to free memory."""
    card = _card(server, model or "default")
    if load and card.get("state") != "ready":
        typer.echo(f"Loading {card['id']}...", err=True)
        greeting = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        read_reply(server.stream_chat({"model": card["id"], **greeting, **streamed}))
        card = _card(server, card["id"])
    return _endpoint(server, card["id"], card.get("max_model_len"))


def planned_endpoint(
    context: typer.Context, server: Server, model: str | None, folders: Sequence[Path]
) -> Endpoint:
    """What `foredraft serve MODEL` would offer. It loads and downloads nothing."""
    catalog = Catalog(recipe_folders=folders)
    recipe = _entry(context, catalog, model).recipe
    size = recipe.recipe_options.ctx_size
    if not size and (spec := catalog.locate(recipe)):
        size = read_header(spec.main_path).setting("context_length")
    return _endpoint(server, recipe.model_name, size)


@contextmanager
def own_server(
    context: typer.Context, model: str | None, folders: Sequence[Path]
) -> Iterator[Server]:
    """It has a port and a key of its own, so no other client comes to depend on it."""
    catalog = Catalog(recipe_folders=folders)
    recipe = download(catalog, _entry(context, catalog, model), None).recipe
    typer.echo(f"Starting a server for {recipe.model_name}...", err=True)
    with child_server(
        model or recipe.model_name, folders, typed_words(context), detached=True
    ) as server:
        yield server


def _entry(context: typer.Context, catalog: Catalog, model: str | None) -> Entry:
    name = model or next(iter(catalog.startup_models()), catalog.default_name or STARTER)
    return resolve(context, catalog, [name])[0]


def _card(server: Server, model: str) -> dict[str, Any]:
    card = server.get(f"/models/{quote(model, safe='')}")
    if not isinstance(card, dict) or not isinstance(card.get("id"), str):
        raise ForedraftError(f"{server.url} does not describe its models as Foredraft does.")
    return card


def _endpoint(server: Server, model: str, context_size: int | None) -> Endpoint:
    if not context_size:
        guess = f"is not known until it is loaded; assuming {_GUESSED_CONTEXT} tokens"
        typer.echo(f"warning: the context size of {model} {guess}.", err=True)
    key = server.api_key or NO_KEY
    return Endpoint(server.root, key, model, context_size or _GUESSED_CONTEXT)
