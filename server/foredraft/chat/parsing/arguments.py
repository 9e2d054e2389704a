"""Reads a call's arguments in each format's syntax, and hands them on as JSON while they arrive."""

from collections.abc import Sequence

from foredraft.chat.formats.markup import KEY, fill
from foredraft.chat.formats.syntax import (
    PythonArguments,
    QuotedArguments,
    Syntax,
    TaggedArguments,
)
from foredraft.chat.parsing.cursor import Cursor, MalformedError, Reading, Sink, words
from foredraft.chat.parsing.literals import (
    MAX_DEPTH,
    escaping,
    literal_as_json,
    read_json,
    read_keyword_arguments,
    read_literal,
)
from foredraft.chat.schema import (
    Schema,
    dump_json,
    has_type,
    load_json,
    objects,
    property_variants,
    variants,
)


def read_arguments(cursor: Cursor, syntax: Syntax, schema: Schema, sink: Sink) -> Reading[None]:
    if isinstance(syntax, TaggedArguments):
        yield from _TaggedReader(cursor, syntax, schema, sink).read()
    elif isinstance(syntax, PythonArguments):
        yield from read_keyword_arguments(cursor, sink)
    elif not (yield from cursor.sees("{")):
        raise MalformedError
    elif isinstance(syntax, QuotedArguments):
        yield from read_literal(cursor, syntax.quote, sink)
    else:
        yield from read_json(cursor, sink)


class _TaggedReader:
    def __init__(self, cursor: Cursor, tags: TaggedArguments, root: Schema, sink: Sink) -> None:
        self._cursor = cursor
        self._tags = tags
        self._root = root
        self._sink = sink

    def read(self) -> Reading[None]:
        owners = objects(self._root, self._root)
        yield from self._read_pairs(owners, self._tags.end, depth=0, is_list=False)

    def _read_pairs(
        self, owners: Sequence[Schema], end: str, *, depth: int, is_list: bool
    ) -> Reading[None]:
        cursor, tags, sink = self._cursor, self._tags, self._sink
        if depth > MAX_DEPTH:
            raise MalformedError
        sink("[" if is_list else "{")
        comma = ""
        while not (yield from cursor.accept(end)):
            yield from cursor.expect(tags.key_open)
            pieces: list[str] = []
            yield from cursor.until((words(tags.key_close)[0], "\n"), pieces.append)
            key = "".join(pieces)
            if is_list:
                options = [v for each in owners for v in variants(each.get("items"), self._root)]
            else:
                options = property_variants(owners, key, self._root)
            if not tags.json_key_close:
                yield from cursor.expect(tags.key_close)
            elif (yield from cursor.accept(tags.key_close)):
                options = [{"type": "string"}]
            else:
                yield from cursor.read_slots(tags.json_key_close)
                options = [each for each in options if each.get("type") != "string"]
            if tags.key_close.endswith("\n") and (yield from cursor.peek()) == "\n":
                cursor.take(1)
            sink(comma if is_list else f"{comma}{dump_json(key)}: ")
            comma = ", "
            yield from self._read_value(key, options, end, depth)
        sink("]" if is_list else "}")

    def _read_value(self, key: str, options: list[Schema], end: str, depth: int) -> Reading[None]:
        cursor, tags, sink = self._cursor, self._tags, self._sink
        close = fill(tags.value_close, {KEY: key}).rstrip()
        kinds = {option.get("type") for option in options}
        if tags.item and kinds != {"string"} and (yield from cursor.sees(tags.key_open)):
            if not (yield from cursor.sees(close)):
                is_list = "array" in kinds or "object" not in kinds
                is_list &= yield from cursor.sees(tags.key_open + tags.item + tags.key_close)
                yield from self._read_pairs(options, close, depth=depth + 1, is_list=is_list)
                return
            if "string" not in kinds and kinds & {"array", "object"}:
                yield from cursor.expect(close)
                sink("[]" if "array" in kinds else "{}")
                return
        if kinds == {"string"}:
            sink('"')
            yield from self._read_text(close, end, escaping(sink))
            sink('"')
        else:
            pieces: list[str] = []
            yield from self._read_text(close, end, pieces.append)
            sink(_typed("".join(pieces), options))

    def _read_text(self, close: str, end: str, sink: Sink) -> Reading[None]:
        """Nothing is escaped, so a closing tag counts only where a key or the end follows it."""
        cursor, tags = self._cursor, self._tags
        closers = [close, close.lstrip()]
        if tags.raw_open and (yield from cursor.accept(tags.raw_open)):
            closers = [tags.raw_close + each for each in closers]
        while stop := (yield from cursor.until(closers, sink)):
            cursor.take(len(stop))
            if (yield from cursor.sees(tags.key_open)) or (yield from cursor.sees(end)):
                return
            sink(stop)
        raise MalformedError


def _typed(text: str, options: list[Schema]) -> str:
    """The text as JSON: what it spells, unless the schema would rather have a string."""
    if (spelled := literal_as_json(text)) is None:
        return dump_json(text)
    value = load_json(spelled)
    strings = [option for option in options if option.get("type") == "string"]
    fits = any(
        has_type(value, option.get("type")) and value in option.get("enum", [value])
        for option in options
        if option.get("type") != "string"
    )
    # Only the schema can say that Python's spelling is meant, and not a text that looks like it.
    is_prose = spelled != text.strip() and not isinstance(value, bool | None)
    is_typed = any(option.get("type") for option in options)
    return spelled if fits or not (strings or (is_prose and not is_typed)) else dump_json(text)
