"""A tool's schema as a grammar for its arguments, in each format's syntax."""

import re
from typing import Any

from foredraft.chat.formats.spec import JsonArguments, QuotedArguments, TaggedArguments
from foredraft.chat.lark import ANY_TEXT, Lark
from foredraft.chat.schema import Schema, constants, listed, properties, resolve, variants

_SCALARS = ("integer", "number", "boolean", "null")


class ArgumentGrammar:
    """Unless `strict`, keywords that llguidance does not know are ignored."""

    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._root = root
        self._strict = strict
        # Rules by the identity of their schema, which is kept alive beside them.
        self._quoted_rules: dict[int, tuple[str, Schema]] = {}
        self._anything: Schema = {}

    def arguments(self, syntax: JsonArguments | TaggedArguments | QuotedArguments) -> str:
        if isinstance(syntax, TaggedArguments):
            return self._tagged(syntax)
        if isinstance(syntax, QuotedArguments):
            return self._quoted_object(self._root, syntax.quote)
        # Left open, an object lets a small model invent arguments without end.
        closed = {"additionalProperties": False} if "properties" in self._root else {}
        return self._json({**closed, **self._root, "type": "object"}, syntax)

    def _json(self, schema: Schema, spacing: JsonArguments | None = None) -> str:
        spacing = spacing or JsonArguments()
        options = {
            "item_separator": spacing.comma,
            "key_separator": spacing.colon,
            "whitespace_flexible": False,
            "lenient": not self._strict,
        }
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        return self._lark.json({**shared, **schema, "x-guidance": options})

    def _text(self, schema: Schema, closer: str) -> str:
        lark = self._lark
        if choices := [choice for choice in constants(schema) if isinstance(choice, str)]:
            return f"({' | '.join(lark.literal(lark.guard(text) + closer) for text in choices)})"
        limits = []
        if self._strict and ("minLength" in schema or "maxLength" in schema):
            limits.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
        if self._strict and "pattern" in schema:
            limits.append(_whole_match(str(schema["pattern"])))
        if not limits:
            return lark.text_then(ANY_TEXT, closer)
        # Otherwise text that is still too short, say, could run on through the closer.
        without_closer = f"~/(?s:.*){_slashed(re.escape(closer.strip()))}(?s:.*)/"
        return lark.text_then(" & ".join([*(f"/{x}/" for x in limits), without_closer]), closer)

    def _tagged(self, tags: TaggedArguments) -> str:
        lark, required = self._lark, _required(self._root)
        close = tags.value_close.rstrip()
        pairs = []
        for key, schema in properties(self._root, self._root).items():
            options = []
            for variant in variants(schema, self._root):
                if variant.get("type") == "string":
                    key_close, value = tags.key_close, self._text(variant, close)
                else:
                    key_close = tags.json_key_close or tags.key_close
                    value = f"{self._json(variant)} {lark.literal(close)}"
                opening = lark.literal(tags.key_open + lark.guard(key) + key_close)
                options.append(f"{opening} {value} {lark.literal(tags.value_close[len(close) :])}")
            pairs.append(lark.rule(" | ".join(options)) + ("" if key in required else "?"))
        return " ".join((*pairs, lark.literal(tags.end)))

    def _quoted(self, schema: Schema, quote: str) -> str:
        schema = schema or self._anything
        if id(schema) not in self._quoted_rules:
            name = self._lark.reserve()
            self._quoted_rules[id(schema)] = name, schema
            options = (self._quoted_variant(each, quote) for each in variants(schema, self._root))
            self._lark.rule(" | ".join(options), name)
        return self._quoted_rules[id(schema)][0]

    def _quoted_variant(self, schema: Schema, quote: str) -> str:
        kind = schema.get("type")
        if kind == "string":
            return f"{self._lark.literal(quote)} {self._text(schema, quote)}"
        if kind in _SCALARS or constants(schema):
            return self._json(schema)
        if kind == "object" or "properties" in schema:
            return self._quoted_object(schema, quote)
        if kind == "array":
            item = self._quoted(resolve(schema.get("items"), self._root), quote)
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            if most == 0:
                return '"[" "]"'
            more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            return f'"[" ({item} ("," {item}){more}){"" if least else "?"} "]"'
        kinds = ("string", "object", "array", *_SCALARS[1:])
        return " | ".join(self._quoted_variant({"type": kind}, quote) for kind in kinds)

    def _quoted_object(self, schema: Schema, quote: str) -> str:
        lark = self._lark
        if "properties" not in resolve(schema, self._root):
            pair = f"/[A-Za-z0-9_-]+:/ {self._quoted({}, quote)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        required = _required(resolve(schema, self._root))
        # From the last key back: what may follow once a pair is written, and while none is.
        after_some = after_none = '"}"'
        known = properties(schema, self._root)
        for key in sorted(known, key=str.lower, reverse=True):
            pair = f"{lark.literal(lark.guard(key) + ':')} {self._quoted(known[key], quote)}"
            pair += f" {after_some}"
            optional = key not in required
            after_none = lark.rule(pair + (f" | {after_none}" if optional else ""))
            after_some = lark.rule(f'"," {pair}' + (f" | {after_some}" if optional else ""))
        return f'"{{" {after_none}'


def _required(schema: Schema) -> set[Any]:
    return {key for key in listed(schema, "required") if isinstance(key, str)}


def _slashed(pattern: str) -> str:
    """Escapes the slashes and line breaks that would end a Lark regular expression."""
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
    return re.sub(r"(?s)\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), pattern)


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere unless anchored; a terminal matches the whole."""
    start = "" if pattern.startswith("^") else "(?s:.*)"
    anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    body = (pattern[:-1] if anchored else pattern).removeprefix("^")
    return f"{start}(?:{_slashed(body)}){'' if anchored else '(?s:.*)'}"
