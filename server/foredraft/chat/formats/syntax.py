"""The ways to write a call's arguments.

`write` is exact for flat arguments, which is all that examples and hints hold.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.chat.formats.markup import KEY, TYPE, fill
from foredraft.chat.schema import dump_json, type_of


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object."""

    comma: str = ", "
    colon: str = ": "

    def write(self, values: Mapping[str, Any]) -> str:
        pairs = (dump_json(key) + self.colon + dump_json(item) for key, item in values.items())
        return "{" + self.comma.join(pairs) + "}"


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """Each value stands between tags: a string as it is, and anything else as JSON."""

    key_open: str
    key_close: str
    # Takes the place of `key_close` before a value that is not a string, if the format says so.
    # It may name the value's `TYPE`.
    json_key_close: str = ""
    # It may repeat the `KEY`.
    value_close: str
    end: str
    # If set, objects and lists are written as tags too, and this is the key of a list's items.
    item: str = ""
    # These surround a string that holds markup, as XML's CDATA does.
    raw_open: str = ""
    raw_close: str = ""

    def write(self, values: Mapping[str, Any]) -> str:
        return "".join(self._pair(*pair) for pair in values.items()) + self.end

    def _pair(self, key: str, value: Any) -> str:
        key_close = self.key_close
        if isinstance(value, str):
            is_raw = any(character in value for character in "<&\n")
            text = self.raw_open + value + self.raw_close if is_raw else value
        elif self.item and isinstance(value, dict):
            text = "".join(self._pair(*pair) for pair in value.items())
        elif self.item and isinstance(value, list):
            text = "".join(self._pair(self.item, each) for each in value)
        else:
            kind = type_of(value).replace("integer", "number")
            key_close, text = fill(self.json_key_close or key_close, {TYPE: kind}), dump_json(value)
        return self.key_open + key + key_close + text + fill(self.value_close, {KEY: key})


@dataclass(frozen=True)
class QuotedArguments:
    """Like JSON, but keys are bare and sorted, and strings stand unescaped between two `quote`s."""

    quote: str

    def write(self, values: Mapping[str, Any]) -> str:
        quote = self.quote
        pairs = (
            f"{key}:{quote + item + quote if isinstance(item, str) else dump_json(item)}"
            for key, item in sorted(values.items(), key=lambda pair: pair[0].lower())
        )
        return "{" + ",".join(pairs) + "}"


@dataclass(frozen=True)
class PythonArguments:
    """Keyword arguments in parentheses."""

    quote: str = '"'

    def write(self, values: Mapping[str, Any]) -> str:
        return "(" + ", ".join(f"{key}={self.spell(item)}" for key, item in values.items()) + ")"

    def spell(self, value: Any) -> str:
        if isinstance(value, str) and self.quote == "'":
            return "'" + dump_json(value)[1:-1].replace('\\"', '"').replace("'", "\\'") + "'"
        return repr(value) if isinstance(value, bool | None) else dump_json(value)


Syntax = JsonArguments | TaggedArguments | QuotedArguments | PythonArguments
