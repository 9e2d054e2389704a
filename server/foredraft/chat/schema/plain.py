"""A schema for templates that walk it, and know only `type`, `properties`, `items` and `enum`."""

from collections.abc import Mapping
from typing import Any

from foredraft.chat.schema import (
    Schema,
    dump_json,
    map_children,
    mapped,
    required,
    resolve,
    variants,
)
from foredraft.chat.schema.normal import ANNOTATIONS

# Definitions that use each other twice would double the prompt at every level.
_MAX_EXPANSIONS = 500
_MAX_DEPTH = 24


def plain(normal: Schema) -> dict[str, Any]:
    """With references written out, and the alternatives of each part joined under one type."""
    shown = _Writer(normal).write(normal, ())
    return {**shown, "type": "object", "properties": mapped(shown, "properties")}


def with_nesting_described(shown: Schema) -> dict[str, Any]:
    """For templates that give only each argument's type and description."""
    arguments = dict(shown["properties"])
    for key, each in arguments.items():
        if mapped(each, "properties") or mapped(mapped(each, "items"), "properties"):
            shape = dump_json({name: part for name, part in each.items() if name != "description"})
            arguments[key] = {
                **each,
                "description": f"{each.get('description', '')} {shape}".strip(),
            }
    return {**shown, "properties": arguments}


class _Writer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._expansions = 0

    def write(self, schema: Any, inside: tuple[object, ...]) -> dict[str, Any]:
        target = resolve(schema, self._root)
        options = variants(target, self._root)
        joined = _joined([each for each in options if each.get("type") != "null"] or options)
        for source in (target, schema):
            if isinstance(source, Mapping):
                joined |= {key: source[key] for key in ANNOTATIONS if key in source}
        kinds = list(dict.fromkeys(each.get("type", "any") for each in options))
        if "null" in kinds and len(kinds) > 1:
            kinds.remove("null")
            joined["nullable"] = True
        if len(kinds) > 1:
            joined["description"] = (
                f"{joined.get('description', '')} ({' or '.join(kinds)})".strip()
            )
        joined.pop("$defs", None)
        reference = schema.get("$ref") if isinstance(schema, Mapping) else None
        self._expansions += reference is not None
        too_much = self._expansions > _MAX_EXPANSIONS or len(inside) > _MAX_DEPTH
        if reference and (reference in inside or too_much):
            return {key: joined[key] for key in ("type", "description") if key in joined}

        def child(each: Any) -> Any:
            return each if isinstance(each, bool) else self.write(each, (*inside, reference))

        shown = map_children(joined, child)
        if "properties" in shown:
            known = mapped(shown, "properties").items()
            shown["properties"] = {
                key: {} if each is True else each for key, each in known if each is not False
            }
        return shown


def _joined(options: list[Schema]) -> dict[str, Any]:
    if len(options) == 1:
        return dict(options[0])
    joined: dict[str, Any] = {}
    for option in options:
        joined |= {key: value for key, value in option.items() if key not in joined}
    joined.pop("enum", None)
    if options and all("enum" in each for each in options):
        joined["enum"] = [value for each in options for value in each["enum"]]
    if owners := [each for each in options if "properties" in each]:
        choices: dict[str, list[Any]] = {}
        for owner in owners:
            for key, schema in mapped(owner, "properties").items():
                choices.setdefault(key, []).append(schema)
        joined["properties"] = {key: _either(schemas) for key, schemas in choices.items()}
        joined["required"] = [
            key for key in required(owners[0]) if all(key in required(each) for each in owners)
        ]
    return joined


def _either(schemas: list[Any]) -> Any:
    """A key that tells objects apart shows all its values. Of any other, the first is shown."""
    if len(schemas) > 1 and all(isinstance(each, Mapping) and "enum" in each for each in schemas):
        return {"anyOf": schemas}
    return schemas[0]
