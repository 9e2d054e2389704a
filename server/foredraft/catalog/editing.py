"""A change to a recipe. Changes arrive over HTTP, so some settings are out of their reach."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from foredraft.catalog.files.model_files import named_checkpoints
from foredraft.catalog.recipe_file import within_limit
from foredraft.catalog.recipe_folders import load_document
from foredraft.catalog.recipe_patch import layer_of, moved, patched
from foredraft.catalog.recipe_reader import Entry, read_recipe, with_template_text
from foredraft.catalog.spellings.layers import Layer
from foredraft.catalog.spellings.llamacpp_args import map_llamacpp_args
from foredraft.contracts.errors import InvalidRequestError, RecipeError

_RPC_SERVERS = ("recipe_options", "rpc_servers")


@dataclass(frozen=True)
class Edit:
    entry: Entry
    # The file's new contents.
    data: bytes
    # The command line's flags that still hold. The latest word on a setting wins.
    flags: Layer
    # Those that the recipe did not name before.
    new_checkpoints: frozenset[str]


def edited(
    current: Entry | None, model_id: str, changes: Mapping[str, Any], path: Path, flags: Layer
) -> Edit:
    """`path` is where the result would be kept. Raises `KeyFault` for a bad setting."""
    old, before = {}, None
    if current is not None:
        old = load_document(current.path) if current.path else current.document
        before = read_recipe(old, (current.path or path).parent, model_id)
        old = old if current.path == path else moved(old, before)
    document = patched(old, changes) | {"model_name": model_id}
    after = read_recipe(document, path.parent, model_id).recipe
    template = before.recipe.recipe_options.chat_template if before else None
    if after.recipe_options.chat_template not in (None, template):
        raise _refusal("a chat template", "chat_template")
    if _rpc_servers(document) != _rpc_servers(old):
        raise _refusal("RPC servers", "rpc_servers")
    flags = flags.without(layer_of(changes).without(Layer({_RPC_SERVERS: None})))
    entry = with_template_text(read_recipe(document, path.parent, model_id, flags))
    return Edit(
        replace(entry, path=path),
        within_limit(json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n"),
        flags,
        frozenset(named_checkpoints(after))
        - set(named_checkpoints(before.recipe) if before else ()),
    )


@contextmanager
def turn_to_edit(home: Path) -> Iterator[None]:
    """One change at a time, over all the threads and servers that share the home."""
    lock = FileLock(home / ".recipes.lock")
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise RecipeError(f"{home}: cannot be written to: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def _rpc_servers(document: dict[str, Any]) -> tuple[object, object]:
    """The key's and the flag's: one that the other hides comes into force when that goes."""
    options = document.get("recipe_options") or {}
    flagged = map_llamacpp_args(options.get("llamacpp_args")).values.get(_RPC_SERVERS)
    return options.get("rpc_servers", flagged) or None, flagged or None


def _refusal(what: str, key: str) -> InvalidRequestError:
    message = f"A request cannot set {what}. Edit the recipe's file."
    return InvalidRequestError(message, f"recipe_options.{key}")
