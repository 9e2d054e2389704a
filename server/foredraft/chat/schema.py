"""The little that formats need to know of JSON and of a tool's schema, which may be any JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]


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


def resolve(schema: Any, root: Schema) -> Schema:
    """Follows one local `$ref`. What is not a schema object allows anything."""
    if isinstance(schema, Mapping) and str(schema.get("$ref")).startswith("#"):
        path, schema = schema["$ref"].split("/")[1:], root
        for key in path:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def listed(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def properties(schema: Schema, root: Schema) -> dict[str, Schema]:
    found = resolve(schema, root).get("properties")
    if not isinstance(found, Mapping):
        return {}
    return {key: resolve(value, root) for key, value in found.items()}


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def variants(schema: Schema, root: Schema) -> list[Schema]:
    """The schema's alternatives, each with at most one `type`."""
    options = listed(schema, "anyOf") or listed(schema, "oneOf") or [schema]
    found: list[Schema] = []
    for option in (resolve(option, root) for option in options):
        if kinds := listed(option, "type"):
            found += [{**option, "type": kind} for kind in kinds]
        elif constants(option) and all(isinstance(value, str) for value in constants(option)):
            found.append({**option, "type": "string"})
        else:
            found.append(option)
    return found


def is_text(schema: Schema, root: Schema) -> bool:
    return all(variant.get("type") == "string" for variant in variants(schema, root))
