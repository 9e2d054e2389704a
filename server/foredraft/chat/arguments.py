"""Reads a call's arguments in each format's syntax, and hands them on as JSON while they arrive."""

import re
from typing import Any

from foredraft.chat.cursor import Cursor, MalformedError, Reading, Sink, words
from foredraft.chat.formats.spec import JsonArguments, QuotedArguments, TaggedArguments
from foredraft.chat.schema import Schema, dump_json, is_text, load_json, properties, variants

_BETWEEN_STRINGS = re.compile(r"[ \t\r\n,:0-9a-zA-Z.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BARE_KEY = re.compile(r"[^:{}<]*")
_BARE_VALUE = re.compile(r"[0-9a-zA-Z.+-]*")
# Small models put real line breaks in JSON strings.
_CONTROL_ESCAPES = {code: dump_json(chr(code))[1:-1] for code in range(32)}
# Templates print these the Python way, and so models have learned to.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
_MAX_DEPTH = 64


def read_arguments(
    cursor: Cursor,
    syntax: JsonArguments | TaggedArguments | QuotedArguments,
    schema: Schema,
    sink: Sink,
) -> Reading[None]:
    if isinstance(syntax, TaggedArguments):
        yield from _read_tagged(cursor, syntax, schema, sink)
    elif not (yield from cursor.sees("{")):
        raise MalformedError
    elif isinstance(syntax, QuotedArguments):
        yield from _read_quoted(cursor, syntax.quote, sink, 0)
    else:
        yield from read_json(cursor, sink)


def parse(text: str) -> Any:
    try:
        return load_json(text)
    except ValueError:
        raise MalformedError from None


def read_json(cursor: Cursor, sink: Sink | None = None) -> Reading[Any]:
    """Reads a string, an object or an array."""
    pieces = []

    def emit(text: str) -> None:
        pieces.append(text)
        if sink:
            sink(text)

    yield from cursor.skip_space()
    depth = 0
    while True:
        character = yield from cursor.peek()
        if character == '"':
            yield from _read_json_string(cursor, emit)
        elif character in ("{", "[") or (depth and character in ("}", "]")):
            depth += 1 if character in "{[" else -1
            emit(cursor.take(1))
        elif not depth or not (yield from cursor.span(_BETWEEN_STRINGS, emit)):
            raise MalformedError
        if not depth:
            return parse("".join(pieces))


def _read_json_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    sink(cursor.take(1))
    while True:
        yield from cursor.span(_IN_STRING, lambda text: sink(text.translate(_CONTROL_ESCAPES)))
        if (yield from cursor.peek()) == '"':
            return sink(cursor.take(1))
        if not (yield from cursor.peek(1)):
            raise MalformedError
        sink(cursor.take(2))


def _escaping(sink: Sink) -> Sink:
    return lambda text: sink(dump_json(text)[1:-1])


def _read_tagged(
    cursor: Cursor, tags: TaggedArguments, schema: Schema, sink: Sink
) -> Reading[None]:
    known = properties(schema, schema)
    sink("{")
    comma = ""
    while not (yield from cursor.accept(tags.end)):
        yield from cursor.expect(tags.key_open)
        pieces: list[str] = []
        yield from cursor.until((words(tags.key_close)[0], "\n"), pieces.append)
        key = "".join(pieces)
        if tags.json_key_close and (yield from cursor.accept(tags.json_key_close)):
            wanted: Schema = {}
        else:
            yield from cursor.expect(tags.key_close)
            wanted = {"type": "string"} if tags.json_key_close else known.get(key, {})
        if tags.key_close.endswith("\n") and (yield from cursor.peek()) == "\n":
            cursor.take(1)
        sink(f"{comma}{dump_json(key)}: ")
        comma = ", "
        if is_text(wanted, schema):
            sink('"')
            yield from _read_tagged_value(cursor, tags, _escaping(sink))
            sink('"')
        else:
            pieces = []
            yield from _read_tagged_value(cursor, tags, pieces.append)
            sink(_typed("".join(pieces), variants(wanted, schema)))
    sink("}")


def _read_tagged_value(cursor: Cursor, tags: TaggedArguments, sink: Sink) -> Reading[None]:
    """Nothing is escaped, so a closing tag counts only where a key or the end follows it."""
    close = tags.value_close.rstrip()
    while stop := (yield from cursor.until((close, close.lstrip()), sink)):
        cursor.take(len(stop))
        if (yield from cursor.sees(tags.key_open)) or (yield from cursor.sees(tags.end)):
            return
        sink(stop)
    raise MalformedError


def _typed(text: str, options: list[Schema]) -> str:
    """The text as JSON: what it spells, unless the schema would rather have a string."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = load_json(spelled)
    except ValueError:
        return dump_json(text)
    kinds = [option.get("type") for option in options]
    fits = any(name in kinds for name in _TYPE_NAMES.get(type(value), ()))
    return spelled if fits or "string" not in kinds else dump_json(text)


def _read_quoted(cursor: Cursor, quote: str, sink: Sink, depth: int) -> Reading[None]:
    if depth > _MAX_DEPTH:
        raise MalformedError
    yield from cursor.skip_space()
    opening = yield from cursor.peek()
    if (yield from cursor.accept(quote)):
        yield from _read_quoted_string(cursor, quote, sink)
    elif opening == '"':
        yield from read_json(cursor, sink)
    elif opening in ("{", "["):
        closing = "}" if opening == "{" else "]"
        sink(cursor.take(1))
        first = True
        while not (yield from cursor.accept(closing)):
            if not first:
                yield from cursor.expect(",")
                sink(", ")
            first = False
            if opening == "{":
                yield from _read_quoted_key(cursor, quote, sink)
            yield from _read_quoted(cursor, quote, sink, depth + 1)
        sink(closing)
    else:
        word = yield from cursor.span(_BARE_VALUE)
        sink(dump_json(parse(_PYTHON_WORDS.get(word, word))))


def _read_quoted_key(cursor: Cursor, quote: str, sink: Sink) -> Reading[None]:
    if (yield from cursor.accept(quote)):
        yield from _read_quoted_string(cursor, quote, sink)
    else:
        sink(dump_json((yield from cursor.span(_BARE_KEY)).strip().strip('"')))
    yield from cursor.expect(":")
    sink(": ")


def _read_quoted_string(cursor: Cursor, quote: str, sink: Sink) -> Reading[None]:
    sink('"')
    yield from cursor.until((quote,), _escaping(sink))
    yield from cursor.expect(quote)
    sink('"')
