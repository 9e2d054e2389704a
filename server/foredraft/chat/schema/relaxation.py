"""Gives a grammar as much of a schema as it can hold."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from foredraft.chat.schema import Schema, map_children
from foredraft.chat.schema.normal import SchemaError, normalise
from foredraft.contracts.errors import InvalidRequestError

T = TypeVar("T")

# Those that llguidance knows. By the standard, any other format is only a remark.
FORMATS = frozenset(
    ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
)
_NEVER_HELD = frozenset(
    (
        *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
        *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
        *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    )
)
_VALUE_LIMITS = frozenset(
    (
        *("pattern", "format", "minLength", "maxLength", "allOf", "multipleOf", "minimum"),
        *("maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
        *("minProperties", "maxProperties", "patternProperties"),
    )
)
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")


class UnheldError(ValueError):
    """No grammar holds the schema as closely as was asked. The message is the reason."""


def hold(schema: Schema, build: Callable[[Schema], T], *, strict: bool) -> tuple[T, list[str]]:
    """What `build` makes of the first form that it takes, and the keywords that were left out.

    `build` refuses a form by raising `InvalidRequestError` or `UnheldError`.
    """
    reason = ""
    try:
        for form, dropped in _forms(schema, strict):
            if strict and dropped:
                raise UnheldError(f"a grammar cannot hold {', '.join(dropped)}")
            try:
                return build(form), dropped
            except (InvalidRequestError, UnheldError) as error:
                reason = str(error).partition("\n")[0].split(" cannot be compiled: ")[-1]
                if strict:
                    break
    except SchemaError as error:
        reason = str(error)
    raise UnheldError(re.sub(r"^at \d+\(\d+\): ", "", reason))


def _forms(schema: Schema, strict: bool) -> Iterator[tuple[Schema, list[str]]]:
    normal = normalise(schema, exact=strict)
    dropped = set(normal.inexact)
    closest = _without(normal.schema, _NEVER_HELD, dropped)
    yield closest, sorted(dropped)
    if (shape := _without(closest, _VALUE_LIMITS, dropped)) != closest:
        yield shape, sorted(dropped)


def _without(schema: Any, keywords: frozenset[str], dropped: set[str]) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if _asks_nothing(keyword, value):
            continue
        if keyword in keywords or (keyword == "pattern" and _LOOKS_AROUND.search(str(value))):
            dropped.add(keyword)
        else:
            kept[keyword] = value
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)
    return map_children(kept, lambda child: _without(child, keywords, dropped))


def _asks_nothing(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return not (isinstance(value, str) and value in FORMATS)
    if keyword == "propertyNames":
        return value in ({}, True, {"type": "string"})
    return keyword == "uniqueItems" and not value
