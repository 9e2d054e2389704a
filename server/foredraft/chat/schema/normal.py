"""The one normal form of a client's JSON Schema, which prompts, argument types and grammars read.

In it a schema is `false`, a `$ref` into the root's `$defs`, one alternative, or an `anyOf` of
alternatives. An alternative has at most one `type`, an `enum` for a `const`, and no reference or
combination of its own, other than an `allOf` of second patterns. No definition is a bare reference.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from foredraft.chat.schema import DEFINITIONS, Schema, listed, map_children, type_of
from foredraft.chat.schema.intersection import KEYWORDS_OF, Merger, disjoint, tidied
from foredraft.chat.schema.references import References

# Schemas that are visited or merged. Combinations can multiply, so size alone bounds nothing.
MAX_STEPS = 200_000
ANNOTATIONS = ("title", "description", "default", "examples", "deprecated")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_STRUCTURE = frozenset(
    (*_COMBINATIONS, "$ref", "$defs", "definitions", "$schema", "$id", "$anchor", "$comment")
) | {"nullable", "discriminator", "additionalItems"}


class SchemaError(ValueError):
    """The schema is too intricate to normalise."""


@dataclass(frozen=True)
class Normal:
    schema: Schema
    # The keywords and references that the normal form is looser than.
    inexact: frozenset[str]


def normalise(schema: Schema, *, exact: bool = False) -> Normal:
    try:
        return _Normaliser(schema, exact).normal()
    except RecursionError:
        raise SchemaError("its combinations are nested too deeply") from None


class _Normaliser:
    def __init__(self, root: Schema, exact: bool) -> None:
        self._root = root
        self._exact = exact
        self._references = References(root)
        self._inexact: set[str] = set()
        self._merger = Merger(self._inexact, exact=exact)
        self._steps = 0
        # By a schema's identity. Each is part of the root, or is kept alive by the merger.
        self._names: dict[int, str] = {}
        self._ends: dict[int, Any] = {}
        self._known: dict[int, list[Schema] | None] = {}
        self._waiting: list[tuple[str, Any]] = []

    def normal(self) -> Normal:
        body = self._expanded(self._root)
        if body is False:
            raise SchemaError("no value fits it")
        definitions = {}
        while self._waiting:
            name, schema = self._waiting.pop()
            definitions[name] = self._expanded(schema)
        schema = {**body, "$defs": definitions} if definitions else body
        return Normal(schema, frozenset(self._inexact))

    def _child(self, schema: Any) -> Any:
        """Whatever involves a reference becomes a definition, so that recursion ends."""
        if not isinstance(schema, Mapping):
            return schema is not False
        if not _refers(schema):
            return self._expanded(schema)
        target = self._past_references(schema)
        if id(target) not in self._names:
            self._names[id(target)] = name = f"d{len(self._names)}"
            self._waiting.append((name, target))
        return {"$ref": DEFINITIONS + self._names[id(target)], **_annotations(schema)}

    def _expanded(self, schema: Any) -> Any:
        options = [map_children(each, self._child) for each in self._variants(schema)]
        self._spend(1 + sum(len(listed(each, "enum")) // 16 + 1 for each in options))
        notes = _annotations(schema)
        if len(options) == 1:
            return {**options[0], **notes}
        options = [{k: v for k, v in each.items() if k not in notes} for each in options]
        return {"anyOf": options, **notes} if options else False

    def _variants(self, schema: Any) -> list[Schema]:
        schema = self._past_references(schema)
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        if id(schema) not in self._known:
            # A schema that is one of its own alternatives adds nothing to them.
            self._known[id(schema)] = None
            self._known[id(schema)] = self._combined(schema)
        if (known := self._known[id(schema)]) is None:
            self._inexact.add("$ref")
        return known or []

    def _combined(self, schema: Schema) -> list[Schema]:
        groups = [self._variants(each) for each in listed(schema, "allOf")]
        if "$ref" in schema:
            groups.append(self._variants(self._target(schema)))
        for keyword in ("anyOf", "oneOf"):
            if branches := [self._variants(each) for each in listed(schema, keyword)]:
                groups.append([variant for branch in branches for variant in branch])
        found = _own_variants(schema)
        for group in groups:
            self._spend(len(found) * len(group))
            found = self._merged(found, group)
        if self._exact and not self._exclusive(schema):
            self._inexact.add("oneOf")
        if schema.get("nullable") is True:
            found.append({"type": "null"})
        return found

    def _merged(self, firsts: list[Schema], seconds: list[Schema]) -> list[Schema]:
        merged = (self._merger.merge(*pair) for pair in product(firsts, seconds))
        return [variant for variant in merged if variant is not None]

    def _exclusive(self, schema: Schema) -> bool:
        """Whether reading its `oneOf` as an `anyOf` changes nothing."""
        own = _own_variants(schema)
        branches = [self._merged(own, self._variants(each)) for each in listed(schema, "oneOf")]
        self._spend(sum(map(len, branches)) ** 2 // 2)
        return all(
            disjoint(first, second, self._variants)
            for pair in combinations(branches, 2)
            for first, second in product(*pair)
        )

    def _past_references(self, schema: Any) -> Any:
        """The end of a chain of bare references, which may be too long for recursion."""
        chain: dict[int, None] = {}
        while _is_bare_reference(schema):
            if id(schema) in chain:
                self._inexact.add("$ref")
                schema = True
            elif id(schema) in self._ends:
                schema = self._ends[id(schema)]
            else:
                chain[id(schema)] = None
                schema = self._target(schema)
        self._ends.update(dict.fromkeys(chain, schema))
        return schema

    def _target(self, schema: Schema) -> Any:
        try:
            return self._references.target(schema["$ref"])
        except LookupError:
            self._inexact.add(f"the $ref {str(schema['$ref'])[:100]!r}, which is not in the schema")
            return True

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError(f"it expands to more than {MAX_STEPS} parts")


def _annotations(schema: Any) -> dict[str, Any]:
    known = schema if isinstance(schema, Mapping) else {}
    return {keyword: value for keyword, value in known.items() if keyword in ANNOTATIONS}


def _is_bare_reference(schema: Any) -> bool:
    if not isinstance(schema, Mapping) or "$ref" not in schema:
        return False
    return all(key in ANNOTATIONS or key in ("$ref", "$defs", "definitions") for key in schema)


def _refers(schema: Any) -> bool:
    return isinstance(schema, Mapping) and (
        "$ref" in schema
        or any(_refers(each) for keyword in _COMBINATIONS for each in listed(schema, keyword))
    )


def _own_variants(schema: Schema) -> list[Schema]:
    """One for each of its types, leaving its references and combinations aside."""
    own = {key: value for key, value in _modern(schema).items() if key not in _STRUCTURE}
    if own.get("not") in ({}, True):
        return []
    if "const" in own:
        value = own.pop("const")
        own["enum"] = [value] if value in listed(own, "enum") or "enum" not in own else []
    if not isinstance(own.get("enum", []), list):
        del own["enum"]
    given = listed(own, "type") or [own.get("type")]
    kinds = [kind for kind in KEYWORDS_OF if kind in given]
    kinds.sort(key=given.index)
    if not kinds and "enum" in own:
        kinds = list(dict.fromkeys(map(type_of, own["enum"])))
    elif not kinds:
        return [{key: value for key, value in own.items() if key != "type"}]
    if "number" in kinds and "integer" in kinds:
        kinds.remove("integer")
    return [variant for kind in kinds if (variant := tidied({**own, "type": kind}))]


def _modern(schema: Schema) -> dict[str, Any]:
    """Drafts 4 to 7 spell tuples and exclusive bounds differently."""
    modern = dict(schema)
    if isinstance(modern.get("items"), list):
        modern["prefixItems"] = modern["items"]
        modern["items"] = modern.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(modern.get(exclusive), bool) and modern.pop(exclusive) and bound in modern:
            modern[exclusive] = modern.pop(bound)
    return modern
