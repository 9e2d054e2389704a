"""Reads JSON and its near relatives, and hands them on as JSON while they arrive."""

import re
from collections.abc import Callable
from typing import Any

from foredraft.chat.parsing.cursor import Cursor, MalformedError, Reading, Sink
from foredraft.chat.schema import dump_json, load_json

MAX_DEPTH = 64

_BETWEEN_STRINGS = re.compile(r"[ \t\r\n,:0-9a-zA-Z.+-]*")
_IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_BARE_KEY = re.compile(r"[^:{}<]*")
_BARE_VALUE = re.compile(r"[0-9a-zA-Z.+-]*")
_KEYWORD = re.compile(r"""[^\s=,()'"]*""")
# Small models put real line breaks in JSON strings.
_CONTROL_ESCAPES = {code: dump_json(chr(code))[1:-1] for code in range(32)}
_ESCAPES = dict(zip("ntrbf\\'\"", "\n\t\r\b\f\\'\"", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4}
# Templates print these the Python way, and so models have learned to.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_CLOSING = {"{": "}", "[": "]", "(": ")"}


def parse(text: str) -> Any:
    try:
        return load_json(text)
    except ValueError:
        raise MalformedError from None


def escaping(sink: Sink) -> Sink:
    return lambda text: sink(dump_json(text)[1:-1])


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
        yield from cursor.span(_IN_STRING['"'], lambda text: sink(text.translate(_CONTROL_ESCAPES)))
        if (yield from cursor.peek()) == '"':
            return sink(cursor.take(1))
        if not (yield from cursor.peek(1)):
            raise MalformedError
        sink(cursor.take(2))


def literal_as_json(text: str) -> str | None:
    """The JSON of a whole text that is JSON or a Python literal."""
    try:
        load_json(text)
    except ValueError:
        cursor = Cursor()
        cursor.add(text)
        cursor.ended = True
        pieces: list[str] = []
        try:
            next(read_literal(cursor, "", pieces.append), None)
        except MalformedError:
            return None
        return None if cursor.take(len(text)).strip() else "".join(pieces)
    return text.strip()


def read_literal(cursor: Cursor, quote: str, sink: Sink, depth: int = 0) -> Reading[None]:
    """Reads a Python literal, in which a string may also stand unescaped between two `quote`s."""
    if depth > MAX_DEPTH:
        raise MalformedError
    yield from cursor.skip_space()
    opening = yield from cursor.peek()
    if (yield from _read_string(cursor, quote, sink)):
        return
    if opening not in _CLOSING:
        word = yield from cursor.span(_BARE_VALUE)
        return sink(dump_json(parse(_PYTHON_WORDS.get(word, word))))

    def read_item() -> Reading[None]:
        if opening == "{":
            yield from cursor.skip_space()
            if not (yield from _read_string(cursor, quote, sink)):
                sink(dump_json((yield from cursor.span(_BARE_KEY)).strip()))
            yield from cursor.expect(":")
            sink(": ")
        yield from read_literal(cursor, quote, sink, depth + 1)

    cursor.take(1)
    sink("{" if opening == "{" else "[")
    yield from _read_items(cursor, _CLOSING[opening], read_item, sink)
    return sink("}" if opening == "{" else "]")


def read_keyword_arguments(cursor: Cursor, sink: Sink) -> Reading[None]:
    def read_argument() -> Reading[None]:
        yield from cursor.skip_space()
        key = yield from cursor.span(_KEYWORD)
        yield from cursor.expect("=")
        sink(f"{dump_json(key)}: ")
        yield from cursor.skip_space()
        if (yield from cursor.peek()) in _IN_STRING:
            yield from _read_python_string(cursor, sink, is_argument=True)
        else:
            yield from read_literal(cursor, "", sink)

    yield from cursor.expect("(")
    sink("{")
    yield from _read_items(cursor, ")", read_argument, sink)
    sink("}")


def _read_items(
    cursor: Cursor, closing: str, read_item: Callable[[], Reading[None]], sink: Sink
) -> Reading[None]:
    comma = ""
    while not (yield from cursor.accept(closing)):
        sink(comma)
        comma = ", "
        yield from read_item()
        if not (yield from cursor.sees(closing)):
            yield from cursor.expect(",")


def _read_string(cursor: Cursor, quote: str, sink: Sink) -> Reading[bool]:
    """False if no string comes next."""
    if quote and (yield from cursor.accept(quote)):
        sink('"')
        yield from cursor.until((quote,), escaping(sink))
        yield from cursor.expect(quote)
        sink('"')
    elif (yield from cursor.peek()) in _IN_STRING:
        yield from _read_python_string(cursor, sink, is_argument=False)
    else:
        return False
    return True


def _read_python_string(cursor: Cursor, sink: Sink, *, is_argument: bool) -> Reading[None]:
    """Templates escape nothing in an argument, so its quote counts only where it can end."""
    quote, text = cursor.take(1), escaping(sink)
    sink('"')
    while True:
        yield from cursor.span(_IN_STRING[quote], text)
        if not (character := cursor.take(1)):
            raise MalformedError
        if character != quote:
            yield from _read_escape(cursor, sink)
        elif not is_argument or (yield from _ends_argument(cursor)):
            return sink('"')
        else:
            text(quote)


def _read_escape(cursor: Cursor, sink: Sink) -> Reading[None]:
    kind = yield from cursor.peek()
    if kind in _ESCAPES:
        return escaping(sink)(_ESCAPES[cursor.take(1)])
    digits = ""
    for offset in range(_HEX_DIGITS.get(kind, 0)):
        digits += yield from cursor.peek(1 + offset)
    if len(digits) == _HEX_DIGITS.get(kind) and re.fullmatch("[0-9a-fA-F]+", digits):
        return sink("\\u" + cursor.take(1 + len(digits))[1:].zfill(4))
    return sink("\\\\")


def _ends_argument(cursor: Cursor) -> Reading[bool]:
    """Whether another argument, another call or the end of the calls comes next."""
    ahead = ""
    while len(ahead) < 256 and (character := (yield from cursor.peek(len(ahead)))):
        ahead += character
        if character in "=(]'\"<":
            break
    return bool(re.fullmatch(r"\s*(,\s*[^\s=,()]+\s*=|,?\s*\)\s*(,\s*\S+\(|,?\s*[\]<]|))", ahead))
