"""One call while it is being read: its arguments so far, and how sure that reading is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.chat.parsing.cursor import MalformedError, Sink
from foredraft.chat.schema import (
    Schema,
    has_type,
    load_json,
    mapped,
    objects,
    required,
    variants,
)

_ANNOTATIONS = frozenset(("description", "title", "default", "examples", "$schema", "$defs"))
_CHECKED = frozenset(("type", "enum", "items", "properties", "required", "additionalProperties"))
# The alternatives of a recursive schema multiply with each level.
_CHECKED_DEPTH = 5


@dataclass
class PartialCall:
    sink: Sink
    name: str = ""
    schema: Schema = field(default_factory=dict)
    # Where its arguments begin in the reply, once they do.
    arguments_at: int | None = None
    # It was not written as its format says.
    is_repaired: bool = False
    # Another reading is possible, so this one counts only if it fits the schema.
    needs_validation: bool = False
    lacks_brace: bool = False
    _pieces: list[str] = field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        return keys_of(self.schema)

    @property
    def required(self) -> list[str]:
        return [key for owner in objects(self.schema, self.schema) for key in required(owner)]

    @property
    def takes_text(self) -> bool:
        """A custom tool has this one argument, and its model may write the text bare."""
        return self.keys == ["input"]

    def write(self, text: str) -> None:
        self._pieces.append(text)
        self.sink(text)

    def guess(self) -> None:
        self.is_repaired = self.needs_validation = True

    def check(self, *, strict: bool) -> None:
        """Raises unless the arguments can be trusted. With `strict`, they must surely be valid."""
        try:
            arguments = load_json("".join(self._pieces))
        except ValueError:
            raise MalformedError from None
        must_fit = self.needs_validation or strict
        if must_fit and not fits(arguments, self.schema, self.schema, surely=strict):
            raise MalformedError
        if self.needs_validation and self._swallows_a_key(arguments):
            raise MalformedError
        last = next(reversed(arguments.values()), None)
        if self.lacks_brace and isinstance(last, dict):
            # The brace may belong anywhere inside that object.
            is_deep = any(isinstance(each, dict) for each in last.values())
            if is_deep or not last.keys().isdisjoint(self.keys or last):
                raise MalformedError

    def _swallows_a_key(self, arguments: Mapping[str, Any]) -> bool:
        """Whether a string holds what could be an argument that the call lacks."""
        missing = "|".join(re.escape(key) for key in self.keys if key not in arguments)
        as_key = re.compile(rf"""\b({missing or "(?!)"})([:=>"']|</)""")
        return any(isinstance(each, str) and as_key.search(each) for each in arguments.values())


def keys_of(schema: Schema) -> list[str]:
    owners = objects(schema, schema)
    return list({key: None for owner in owners for key in mapped(owner, "properties")})


def fits(value: Any, schema: Any, root: Schema, *, surely: bool = False, depth: int = 0) -> bool:
    """By keys, types and enums. With `surely`, False too where the schema asks more than that."""

    def holds(part: Any, wanted: Any) -> bool:
        return fits(part, wanted, root, surely=surely, depth=depth + 1)

    def takes(option: Schema) -> bool:
        if option.keys() <= _ANNOTATIONS:
            return True
        if depth > _CHECKED_DEPTH or (surely and option.keys() - _ANNOTATIONS - _CHECKED):
            return not surely
        if isinstance(value, list) and not all(holds(v, option.get("items")) for v in value):
            return False
        if isinstance(value, dict):
            known = mapped(option, "properties")
            others = option.get("additionalProperties", "properties" not in option)
            is_whole = value.keys() >= {*required(option)}
            if not (is_whole and all(holds(v, known.get(key, others)) for key, v in value.items())):
                return False
        is_typed = "type" not in option or has_type(value, option["type"])
        return is_typed and value in option.get("enum", [value])

    return any(map(takes, variants(schema, root)))
