"""A tool's schema, in its normal form, as a grammar for its arguments in each format's syntax."""

from collections.abc import Callable, Iterable
from typing import Any

from foredraft.chat.formats.markup import KEY, TYPE, fill
from foredraft.chat.formats.syntax import (
    JsonArguments,
    PythonArguments,
    QuotedArguments,
    Syntax,
    TaggedArguments,
)
from foredraft.chat.grammars.lark import ANY_TEXT, Lark
from foredraft.chat.grammars.strings import string_limits, without
from foredraft.chat.schema import Schema, mapped, objects, required, resolve, standalone, variants
from foredraft.chat.schema.intersection import KEYWORDS_OF
from foredraft.chat.schema.relaxation import UnheldError

_TYPED_KEYWORDS = frozenset(keyword for each in KEYWORDS_OF.values() for keyword in each)
# Only JSON's own grammar holds these.
_JSON_ONLY = ("enum", "minProperties", "maxProperties", "patternProperties", "prefixItems")
_FREE_KEY = "/[A-Za-z0-9_.-]+/"


def argument_grammar(lark: Lark, syntax: Syntax, root: Schema, *, strict: bool) -> str:
    """Only a strict tool's strings are held to their limits outside JSON."""
    if not (owners := objects(root, root)):
        raise UnheldError("the arguments must be an object")
    match syntax:
        case TaggedArguments():
            return _Tagged(lark, root, strict, syntax).arguments(owners)
        case QuotedArguments():
            return _Quoted(lark, root, strict, syntax).arguments(owners)
        case PythonArguments():
            return _Python(lark, root, strict).arguments(owners)
    closed = [_closed(owner) for owner in owners]
    return _Values(lark, root, strict).json({"anyOf": closed} if closed[1:] else closed[0], syntax)


def _closed(owner: Schema) -> Schema:
    """Left open, an object lets a small model invent arguments without end."""
    is_listed = "properties" in owner and mapped(owner, "properties").keys() >= {*required(owner)}
    return {**({"additionalProperties": False} if is_listed else {}), **owner, "type": "object"}


class _Values:
    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._root = root
        self._strict = strict
        # By a schema's identity, which the root keeps alive, so that recursion ends.
        self._rules: dict[tuple[int, str], str] = {}

    def json(self, schema: Schema, spacing: JsonArguments | None = None) -> str:
        spacing = spacing or JsonArguments()
        options = {
            "item_separator": spacing.comma,
            "key_separator": spacing.colon,
            "whitespace_flexible": False,
        }
        return self._lark.json({**standalone(schema, self._root), "x-guidance": options})

    def _either(self, schema: Any, write: Callable[[Schema], str], key: str = "") -> str:
        schema = resolve(schema, self._root)
        if (known := (id(schema), key)) not in self._rules:
            if not (options := variants(schema, self._root)):
                raise UnheldError("no value fits a part of it")
            self._rules[known] = name = self._lark.reserve()
            self._lark.rule(" | ".join(map(write, options)), name)
        return self._rules[known]

    def _text(self, schema: Schema, closer: str) -> str:
        lark = self._lark
        if "enum" in schema:
            return _one_of(lark.literal(lark.guard(text) + closer) for text in schema["enum"])
        if not (self._strict and (limits := string_limits(schema))):
            return lark.text_then(ANY_TEXT, closer)
        # Otherwise text that is still too short, say, could run on through the closer.
        return lark.text_then(" & ".join([*limits, without(closer.strip())]), closer)

    def _fields(self, owner: Schema) -> list[tuple[str, Any, bool]]:
        """Each key with its schema, and whether it is required."""
        self._refuse_json_only(owner)
        needed = dict.fromkeys(required(owner), owner.get("additionalProperties", True))
        known = mapped(owner, "properties")
        schemas = {**known, **{key: each for key, each in needed.items() if key not in known}}
        return [
            (self._lark.guard(key), schema, key in needed)
            for key, schema in schemas.items()
            if key in needed or variants(schema, self._root)
        ]

    def _refuse_json_only(self, schema: Schema) -> None:
        if self._strict and (found := [each for each in _JSON_ONLY if each in schema]):
            raise UnheldError(f"this model's call format cannot hold {found[0]} there")

    def _items(self, schema: Schema, item: Callable[[Any], str], comma: str) -> str:
        self._refuse_json_only(schema)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not (isinstance(least, int) and isinstance(most, int | None)):
            raise UnheldError("minItems and maxItems must be whole numbers")
        items = True if "prefixItems" in schema else schema.get("items", True)
        if most == 0 or not (least or variants(items, self._root)):
            return '""'
        one, more = item(items), f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        rest = "" if most == 1 else f"({comma} {one}){more}"
        return f"({one} {rest}){'' if least else '?'}"

    def _in_order(self, pairs: list[tuple[str, str, bool]], comma: str, end: str) -> str:
        """Each pair is its opening text, its value's rule, and whether it is required."""
        lark = self._lark
        # From the last key back: what may follow once a pair is written, and while none is.
        after_some = after_none = lark.literal(end)
        for opening, value, needed in reversed(pairs):
            first, later = (
                f"{lark.literal(each + opening)} {value} {after_some}" for each in ("", comma)
            )
            after_none = lark.rule(first if needed else f"{first} | {after_none}")
            after_some = lark.rule(later if needed else f"{later} | {after_some}")
        return after_none


def _one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _free_values(owner: Schema, default: Any = False) -> Any:
    """For an object that names no keys: the schema of the values under those that are made up."""
    if mapped(owner, "properties") or required(owner):
        return False
    return owner.get("additionalProperties", default and "properties" not in owner)


def _is_anything(schema: Schema) -> bool:
    return "type" not in schema and _TYPED_KEYWORDS.isdisjoint(schema)


class _Tagged(_Values):
    def __init__(self, lark: Lark, root: Schema, strict: bool, tags: TaggedArguments) -> None:
        super().__init__(lark, root, strict)
        self._tags = tags

    def arguments(self, owners: list[Schema]) -> str:
        return f"{_one_of(map(self._pairs, owners))} {self._lark.literal(self._tags.end)}"

    def _pairs(self, owner: Schema) -> str:
        if (values := _free_values(owner)) is not False and KEY not in self._tags.value_close:
            self._refuse_json_only(owner)
            opening = f"{self._lark.literal(self._tags.key_open)} {_FREE_KEY}"
            return f"({opening} {self._either(values, lambda each: self._value(each, ''))})*"
        fields = self._fields(owner)
        pairs = (self._pair(key, each) + ("" if needed else "?") for key, each, needed in fields)
        return " ".join(pairs) or '""'

    def _pair(self, key: str, schema: Any) -> str:
        opening = self._tags.key_open + key
        return self._either(schema, lambda each: self._value(each, key, opening), f"<{key}>")

    def _value(self, schema: Schema, key: str, opening: str = "") -> str:
        lark, tags, kind = self._lark, self._tags, schema.get("type")
        whole_close = fill(tags.value_close, {KEY: key})
        close = whole_close.rstrip()
        options = []
        if kind == "string" or _is_anything(schema):
            options.append(f"{lark.literal(opening + tags.key_close)} {self._text(schema, close)}")
        if kind != "string" and (tags.json_key_close or not options):
            name = {TYPE: kind.replace("integer", "number")} if kind else {}
            key_close = fill(tags.json_key_close or tags.key_close, name)
            value = f"{self._other(schema)} {lark.literal(close)}"
            options.append(f"{lark.markup(opening + key_close)} {value}")
        return f"{_one_of(options)} {lark.literal(whole_close[len(close) :])}"

    def _other(self, schema: Schema) -> str:
        kind, item = schema.get("type"), self._tags.item
        if item and kind == "array":
            return self._items(schema, lambda each: self._pair(item, each), '""')
        if item and kind == "object" and _free_values(schema, True) is False:
            return self._pairs(schema)
        if kind == "boolean" and "enum" not in schema:
            return '("true" | "false" | "True" | "False")'
        return self.json(schema)


class _Quoted(_Values):
    def __init__(self, lark: Lark, root: Schema, strict: bool, syntax: QuotedArguments) -> None:
        super().__init__(lark, root, strict)
        self._quote = syntax.quote

    def arguments(self, owners: list[Schema]) -> str:
        return _one_of(map(self._object, owners))

    def _value(self, schema: Any) -> str:
        return self._either(schema, self._variant)

    def _variant(self, schema: Schema) -> str:
        kind = schema.get("type")
        if kind is None:
            kinds = ("string", "object", "array", "number", "boolean", "null")
            return " | ".join(self._variant({**schema, "type": each}) for each in kinds)
        if kind == "string":
            return f"{self._lark.literal(self._quote)} {self._text(schema, self._quote)}"
        if kind == "object" and "enum" not in schema:
            return self._object(schema)
        if kind == "array" and not {"enum", "prefixItems"} & schema.keys():
            return f"""("[" {self._items(schema, self._value, '","')} "]")"""
        return self.json(schema)

    def _object(self, schema: Schema) -> str:
        if (values := _free_values(schema, True)) is not False:
            self._refuse_json_only(schema)
            pair = f"/[A-Za-z0-9_.-]+:/ {self._value(values)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        fields = sorted(self._fields(schema), key=lambda field: field[0].lower())
        pairs = [(f"{key}:", self._value(each), needed) for key, each, needed in fields]
        return f'"{{" {self._in_order(pairs, ",", "}")}'


class _Python(_Values):
    def arguments(self, owners: list[Schema]) -> str:
        return f'"(" {_one_of(map(self._keywords, owners))}'

    def _keywords(self, owner: Schema) -> str:
        if (values := _free_values(owner)) is not False:
            self._refuse_json_only(owner)
            pair = f'{_FREE_KEY} "=" {self._value(values)}'
            return f'({pair} (", " {pair})*)? ")"'
        pairs = [
            (f"{key}=", self._value(each), needed) for key, each, needed in self._fields(owner)
        ]
        return self._in_order(pairs, ", ", ")")

    def _value(self, schema: Any) -> str:
        return self._either(schema, self._variant)

    def _variant(self, schema: Schema) -> str:
        """Python's own spellings, beside JSON's, which the parser reads too."""
        lark, kind, options = self._lark, schema.get("type"), []
        values = schema.get("enum", {"boolean": [True, False], "null": [None]}.get(kind or ""))
        limits = string_limits(schema) if self._strict and kind == "string" else []
        if values:
            spelled = (PythonArguments("'").spell(each) for each in values)
            words = [each for each in spelled if each[0] in "'TFN"]
            options += [lark.literal(lark.guard(word)) for word in words]
        elif limits:
            text = " & ".join([*limits, r"/[^'\\]*/"])
            options.append(lark.terminal(f""""'" ({text}) "'" """))
        elif kind == "string" or _is_anything(schema):
            options.append(r"/'([^'\\]|\\(?s:.))*'/")
        elif kind == "array" and "prefixItems" not in schema:
            return f"""("[" {self._items(schema, self._value, '", "')} "]")"""
        return _one_of([*options, self.json(schema)])
