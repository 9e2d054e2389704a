"""Applies a JSON merge patch to a recipe. Patches arrive over HTTP, so some keys are refused."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from foredraft.catalog.files.model_files import named_checkpoints
from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.formats.llamacpp_args import map_llamacpp_args
from foredraft.catalog.formats.speculation import read_speculation
from foredraft.catalog.recipe_file import within_limit
from foredraft.catalog.recipe_folders import load_document
from foredraft.catalog.recipe_reader import (
    Entry,
    gather_speculation,
    read_recipe,
    template_file,
    with_template_text,
)
from foredraft.contracts.errors import InvalidRequestError, RecipeError

_SPECULATION = "speculative_config"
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
    """`path` is where the result would be kept. Raises `FieldError` for a bad setting."""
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
    flags = flags.without(_layer_of(changes).without(Layer({_RPC_SERVERS: None})))
    entry = with_template_text(read_recipe(document, path.parent, model_id, flags))
    return Edit(
        replace(entry, path=path),
        within_limit(json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n"),
        flags,
        frozenset(named_checkpoints(after))
        - set(named_checkpoints(before.recipe) if before else ()),
    )


@contextmanager
def edit_lock(home: Path) -> Iterator[None]:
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


def patched(document: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Applies a JSON merge patch, so that no other spelling of a changed key outvotes it."""
    document, changes = copy.deepcopy(document), copy.deepcopy(dict(changes))
    for source in (document, changes):
        if "checkpoint" in source and source.get("checkpoints") is None:
            source["checkpoints"] = {"main": source.pop("checkpoint")}
    if changes.get(_SPECULATION, {}) is None or _fold_speculation(changes):
        _fold_speculation(document)
    result: dict[str, Any] = _merge(document, changes)
    options = result.get("recipe_options")
    args = map_llamacpp_args(options.get("llamacpp_args") if isinstance(options, dict) else None)
    # Only a null that stays in the file can cancel one of llamacpp_args' flags.
    nulls = {key: None for key, value in Layer.of(changes).values.items() if value is None}
    for key in nulls:
        if args.without(Layer({key: None})).values != args.values and len(key) == 2:
            result[key[0]][key[1]] = None
    if ("checkpoints", "mmproj") in nulls:
        result.pop("mmproj", None)
    return result


def _layer_of(changes: Mapping[str, Any]) -> Layer:
    """The keys that a patch names, in our spelling."""
    changes = copy.deepcopy(dict(changes))
    _fold_speculation(changes)
    given = {key: value for key, value in changes.items() if value is not None or key == "aliases"}
    return Layer.of(given)


def moved(document: dict[str, Any], entry: Entry) -> dict[str, Any]:
    """The document with its paths made absolute, to be kept in another folder."""
    changes: dict[str, Any] = {"checkpoints": {"main": entry.recipe.checkpoints.main}}
    if draft := entry.recipe.speculative_config.draft_model:
        changes[_SPECULATION] = {"draft_model": draft}
    if mmproj := entry.recipe.checkpoints.mmproj:
        changes["checkpoints"]["mmproj"] = mmproj
    options: dict[str, Any] = {}
    if template := template_file(entry):
        options["chat_template"] = str(template)
    if adapters := entry.recipe.recipe_options.lora:
        options["lora"] = [adapter.model_dump() for adapter in adapters]
    if options:
        changes["recipe_options"] = options
    return patched({k: v for k, v in document.items() if k != "$schema"}, changes)


def _fold_speculation(document: dict[str, Any]) -> bool:
    """Moves every structured spelling to the top-level section. Says whether there is one."""
    fields = gather_speculation(document)
    checkpoints = document.get("checkpoints") or {}
    if "draft" in checkpoints:
        fields = read_speculation({"draft_model": checkpoints.pop("draft")}, "checkpoints") | fields
    (document.get("recipe_options") or {}).pop(_SPECULATION, None)
    if fields:
        document[_SPECULATION] = fields
    return bool(fields)


def _merge(target: object, patch: object) -> Any:
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge(merged.get(key), value)
    return merged
