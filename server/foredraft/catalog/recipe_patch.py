"""Changes some settings of a recipe document and keeps the rest."""

import copy
from collections.abc import Mapping
from typing import Any

from foredraft.catalog.recipe_reader import Entry, gather_speculation, template_file
from foredraft.catalog.spellings.layers import Layer
from foredraft.catalog.spellings.llamacpp_args import map_llamacpp_args
from foredraft.catalog.spellings.speculation import read_speculation

_SPECULATION = "speculative_config"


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


def layer_of(changes: Mapping[str, Any]) -> Layer:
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
