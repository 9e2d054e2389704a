"""JSON, and what formats need to know of a schema in the form that `normal.normalise` gives."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Schema = Mapping[str, Any]

DEFINITIONS = "#/$defs/"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


def load_json(text: str) -> Any:
    """Raises `ValueError` for all that is not JSON, NaN and endless nesting included."""
    try:
        return json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("The JSON is nested too deeply") from None


def load_arguments(text: str) -> dict[str, Any]:
    """A call's arguments. Text that is not a JSON object is kept under the key `raw`."""
    try:
        value = load_json(text.strip() or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"raw": text}


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def type_of(value: Any) -> str:
    """JSON Schema's narrowest name for the value's type."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    kinds = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def has_type(value: Any, kind: object) -> bool:
    return kind == type_of(value) or (kind, type_of(value)) == ("number", "integer")


def listed(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def mapped(schema: Schema, keyword: str) -> Schema:
    value = schema.get(keyword)
    return value if isinstance(value, Mapping) else {}


def required(schema: Schema) -> list[str]:
    return [key for key in listed(schema, "required") if isinstance(key, str)]


def resolve(schema: Any, root: Schema) -> Any:
    """What a reference stands for, or else the schema itself."""
    if isinstance(schema, Mapping) and "$ref" in schema:
        return root["$defs"][schema["$ref"].removeprefix(DEFINITIONS)]
    return schema


def variants(schema: Any, root: Schema) -> list[Schema]:
    """The schema's alternatives, each with at most one `type`. None at all if nothing fits it."""
    schema = resolve(schema, root)
    if not isinstance(schema, Mapping):
        return [] if schema is False else [{}]
    return listed(schema, "anyOf") or [schema]


def objects(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that an object can fit."""
    return [each for each in variants(schema, root) if each.get("type", "object") == "object"]


def property_variants(owners: Iterable[Schema], key: str, root: Schema) -> list[Schema]:
    """What the key's value may be, in any of these objects."""
    owners = list(owners)
    named = [each["properties"][key] for each in owners if key in mapped(each, "properties")]
    schemas = named or [each.get("additionalProperties") for each in owners]
    return [variant for schema in schemas for variant in variants(schema, root)]


def map_children(schema: Schema, change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy with each schema that it directly holds changed."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("items", "additionalProperties"):
            changed[keyword] = change(value)
        elif keyword in ("prefixItems", "anyOf", "allOf") and isinstance(value, list):
            changed[keyword] = [change(each) for each in value]
        elif keyword in ("properties", "patternProperties", "$defs") and isinstance(value, Mapping):
            changed[keyword] = {key: change(each) for key, each in value.items()}
    return changed


def standalone(schema: Schema, root: Schema) -> dict[str, Any]:
    """A part of the root, with the definitions that it needs."""
    needed: dict[str, Any] = {}
    body = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
    waiting: list[Any] = [body]
    while waiting:
        if not isinstance(node := waiting.pop(), Mapping):
            continue
        if "$ref" not in node:
            map_children(node, waiting.append)
        elif (name := node["$ref"].removeprefix(DEFINITIONS)) not in needed:
            needed[name] = root["$defs"][name]
            waiting.append(needed[name])
    return {**body, "$defs": needed} if needed else body
