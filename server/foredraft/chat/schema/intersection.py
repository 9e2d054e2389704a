"""Intersects two alternatives of a schema, and tells whether they can overlap."""

from collections.abc import Callable
from typing import Any

from foredraft.chat.schema import Schema, has_type, listed, mapped, required, type_of

# The keywords that apply to values of one type only.
_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
KEYWORDS_OF = {
    "string": ("minLength", "maxLength", "pattern"),
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties", "propertyNames"),
    ),
    "boolean": (),
    "null": (),
}
_TYPED = frozenset(keyword for keywords in KEYWORDS_OF.values() for keyword in keywords)
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# Two of these cannot be written as one, so the second stays behind in an `allOf`.
_KEPT_APART = ("pattern", "format", "multipleOf")
# The first of each pair applies to what the second leaves, but only beside it in one schema.
_COMPLEMENTS = (("items", "prefixItems"), ("additionalProperties", "patternProperties"))


def tidied(variant: Schema) -> Schema | None:
    """Without what its type rules out. None if no value is left."""
    kind = variant.get("type")
    if kind is None:
        return variant
    own = KEYWORDS_OF[kind]
    tidy = {key: value for key, value in variant.items() if key in own or key not in _TYPED}
    if "enum" in tidy:
        tidy["enum"] = [value for value in tidy["enum"] if has_type(value, kind)]
    return None if tidy.get("enum") == [] else tidy


class Merger:
    """Unless `exact`, objects that forbid each other's keys are joined, as their author meant."""

    def __init__(self, inexact: set[str], *, exact: bool) -> None:
        self._inexact = inexact
        self._exact = exact
        # A recursive intersection ends only if the same pair gives the same object again.
        self._pairs: dict[tuple[int, int], Schema] = {}

    def merge(self, first: Schema, second: Schema) -> Schema | None:
        """None if no value fits both."""
        merged = {**first, **{key: value for key, value in second.items() if key not in first}}
        for keyword in first.keys() & second.keys():
            one, other = first[keyword], second[keyword]
            numbers = has_type(one, "number") and has_type(other, "number")
            if keyword == "enum":
                merged[keyword] = _shared(one, other)
            elif one == other:
                continue
            elif keyword == "type":
                if {one, other} != {"integer", "number"}:
                    return None
                merged[keyword] = "integer"
            elif keyword == "required":
                merged[keyword] = list(dict.fromkeys(required(first) + required(second)))
            elif keyword in _LOWER + _UPPER and numbers:
                merged[keyword] = (max if keyword in _LOWER else min)(one, other)
            elif keyword in ("items", "additionalProperties"):
                merged[keyword] = self._both(one, other)
            elif keyword in ("patternProperties", "prefixItems", *_LOWER, *_UPPER):
                self._inexact.add(keyword)
        apart = [{k: second[k]} for k in _KEPT_APART if k in second and second[k] != merged[k]]
        if rest := listed(first, "allOf") + listed(second, "allOf") + apart:
            merged["allOf"] = rest
        if "properties" in merged:
            merged["properties"] = self._properties(first, second)
        for rest_of, some in _COMPLEMENTS:
            if any(rest_of in each and some not in each for each in (first, second)):
                self._inexact.update(merged.keys() & {some})
        return tidied(merged)

    def _properties(self, first: Schema, second: Schema) -> dict[str, Any]:
        def of(owner: Schema, key: str) -> Any:
            others = owner.get("additionalProperties", True) if self._exact else True
            return mapped(owner, "properties").get(key, others)

        keys = {**mapped(first, "properties"), **mapped(second, "properties")}
        return {key: self._both(of(first, key), of(second, key)) for key in keys}

    def _both(self, first: Any, second: Any) -> Any:
        if first is True or first is second:
            return second
        if second is True:
            return first
        return self._pairs.setdefault((id(first), id(second)), {"allOf": [first, second]})


def _shared(first: list[Any], second: list[Any]) -> list[Any]:
    return [a for a in first if any(a == b and type_of(a) == type_of(b) for b in second)]


def disjoint(first: Schema, second: Schema, variants: Callable[[Any], list[Schema]]) -> bool:
    """True only where it is plain that no value fits both: by type, by value, or by a key."""
    if _differ(first, second):
        return True
    if first.get("type") != "object" and second.get("type") != "object":
        return False
    for key in {*required(first), *required(second)}:
        ones, others = (
            variants(mapped(owner, "properties").get(key, _unnamed(owner)))
            for owner in (first, second)
        )
        if all(_differ(one, other) for one in ones for other in others):
            return True
    return False


def _unnamed(owner: Schema) -> Any:
    return "patternProperties" in owner or owner.get("additionalProperties", True)


def _differ(first: Schema, second: Schema) -> bool:
    if "enum" in first and "enum" in second:
        return not _shared(first["enum"], second["enum"])
    kinds = {first.get("type"), second.get("type")}
    return len(kinds - {None}) == 2 and kinds != {"integer", "number"}
