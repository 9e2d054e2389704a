"""Reads arguments in JSON and its near relatives, and hands them on as JSON while they arrive."""

import re

from foredraft.chat.formats.markup import TAG
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import JsonArguments, PythonArguments, QuotedArguments
from foredraft.chat.parsing.cursor import Cursor, MalformedError, Reading, Sink
from foredraft.chat.parsing.partial_call import PartialCall
from foredraft.chat.schema import dump_json, load_json

MAX_DEPTH = 64

_PYTHON = ToolFormat(name="python", arguments=PythonArguments())
_BARE_KEY = re.compile(r"""[^:=,{}()<"'\n]*""")
_BARE_VALUE = re.compile(r"[0-9a-zA-Z.+-]*")
_ESCAPES = dict(zip("ntrbf\\'\"", "\n\t\r\b\f\\'\"", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4}
_DRIVE = re.compile("[A-Za-z]:")
_PLAIN = re.compile(r'[^"]*')
# Templates print these the Python way, and so models have learned to.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_CLOSING = {"{": "}", "[": "]", "(": ")"}


def escaping(sink: Sink) -> Sink:
    return lambda text: sink(dump_json(text)[1:-1])


def is_json(text: str) -> bool:
    try:
        load_json(text)
    except ValueError:
        return False
    return True


def literal_as_json(text: str) -> str | None:
    """The JSON of a whole text that is JSON or a Python literal."""
    if is_json(text):
        return text.strip()
    cursor, pieces = Cursor(), list[str]()
    cursor.add(text)
    cursor.finish()
    try:
        next(LiteralReader(cursor, _PYTHON, PartialCall(pieces.append)).read_value(), None)
    except MalformedError:
        return None
    return None if cursor.take(len(text)).strip() else "".join(pieces)


class LiteralReader:
    """JSON keeps the spacing that the model wrote, so that its tokens stay cached."""

    def __init__(self, cursor: Cursor, form: ToolFormat, call: PartialCall) -> None:
        self._cursor = cursor
        self._call = call
        self._sink: Sink = call.write
        syntax = form.arguments
        self._is_json = isinstance(syntax, JsonArguments)
        self._is_python = isinstance(syntax, PythonArguments)
        # Gemma's, between which nothing is escaped.
        self._raw_quote = syntax.quote if isinstance(syntax, QuotedArguments) else ""
        self._closers = (form.call_close, form.calls_close)
        # All that follows the last call's arguments.
        self._ending = ("}" if form.envelope else "") + form.call_close + form.calls_close
        self._unseen = call.keys
        self._has_lost_a_quote = False

    def read_arguments(self) -> Reading[None]:
        yield from self._cursor.expect(opening := "(" if self._is_python else "{")
        yield from self._read_items(_CLOSING[opening], 0, is_object=True)

    def read_value(self, depth: int = 1, *, is_argument: bool = False) -> Reading[None]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from cursor.skip_space()
        if (yield from self._read_string(is_argument=is_argument)):
            return
        if (opening := (yield from cursor.peek())) in _CLOSING:
            cursor.take(1)
            self._call.is_repaired |= opening == "(" and not self._is_python
            yield from self._read_items(_CLOSING[opening], depth, is_object=opening == "{")
            return
        word = yield from cursor.span(_BARE_VALUE)
        self._call.is_repaired |= self._is_json and word in _PYTHON_WORDS
        if not is_json(word := _PYTHON_WORDS.get(word, word)):
            raise MalformedError
        self._sink(word)

    def read_key(self) -> Reading[str]:
        cursor, pieces = self._cursor, list[str]()
        yield from cursor.skip_space()
        self._sink = pieces.append
        is_quoted = yield from self._read_string(is_argument=False)
        self._sink = self._call.write
        if is_quoted:
            return str(load_json("".join(pieces)))
        key = (yield from cursor.span(_BARE_KEY)).strip()
        if not key or (self._is_json and not key.isidentifier()):
            raise MalformedError
        self._call.is_repaired |= self._is_json
        return key

    def _read_items(self, closing: str, depth: int, *, is_object: bool) -> Reading[None]:
        cursor, call = self._cursor, self._call
        self._sink("{" if is_object else "[")
        comma, gap = "", (yield from self._read_gap())
        while not (yield from cursor.accept(closing)):
            self._sink(comma + gap)
            yield from self._read_pair(depth) if is_object else self.read_value(depth + 1)
            comma, gap = "," if self._is_json else ", ", (yield from self._read_gap())
            if (yield from cursor.accept(",")):
                comma, gap = gap + comma, (yield from self._read_gap())
                call.is_repaired |= not self._is_python and (yield from cursor.sees(closing))
            elif (yield from cursor.sees(closing)):
                continue
            elif not depth and (yield from self._sees_key()):
                call.guess()
            elif not depth and (
                (yield from cursor.sees_any(self._closers)) or (yield from cursor.ends_turn())
            ):
                call.guess()
                call.lacks_brace = True
                break
            else:
                raise MalformedError
        self._sink(gap + ("}" if is_object else "]"))

    def _read_gap(self) -> Reading[str]:
        gap = yield from self._cursor.skip_space()
        return gap if self._is_json else ""

    def _read_pair(self, depth: int) -> Reading[None]:
        cursor = self._cursor
        key = yield from self.read_key()
        if not depth and key in self._unseen:
            self._unseen.remove(key)
        elif not depth and key in self._call.keys and self._call.needs_validation:
            raise MalformedError
        before = yield from self._read_gap()
        usual, other = "=:" if self._is_python and not depth else ":="
        if not (yield from cursor.accept(usual)):
            yield from cursor.expect(other)
            self._call.guess()
        after = yield from self._read_gap()
        self._sink(dump_json(key) + (f"{before}:{after}" if self._is_json else ": "))
        yield from self.read_value(depth + 1, is_argument=not depth)

    def _sees_key(self, quote: str = "") -> Reading[bool]:
        """Whether one of the tool's other keys comes next, in a way that no text would."""
        cursor, start = self._cursor, self._cursor.position
        sign = "=" if self._is_python else ":"
        spelled = (f'"{key}":' if self._is_json else key + sign + quote for key in self._unseen)
        if not (key := (yield from cursor.sees_any(spelled))):
            return False
        yield from cursor.accept(key)
        # Otherwise the quote ends a text whose last words look like a key.
        is_key = (yield from cursor.peek_past_space()) not in (",", "}", ")")
        cursor.position = start
        return is_key

    def _read_string(self, *, is_argument: bool) -> Reading[bool]:
        """False if no string comes next."""
        cursor, quote = self._cursor, self._raw_quote
        if not (quote and (yield from cursor.accept(quote))):
            if (quote := (yield from cursor.peek())) not in ('"', "'"):
                return False
            cursor.take(1)
        is_native = self._is_python or quote == (self._raw_quote or '"')
        self._call.is_repaired |= not is_native
        self._sink('"')
        if is_native and self._is_json and (path := (yield from self._read_windows_path())):
            escaping(self._sink)(path)
        else:
            yield from self._read_text(quote, is_argument=is_argument and is_native)
        self._sink('"')
        return True

    def _read_windows_path(self) -> Reading[str]:
        """One escape that JSON lacks shows that the path's `\\n` or `\\t` is no escape either."""
        cursor, start = self._cursor, self._cursor.position
        if (yield from cursor.peek(1)) == ":" and (yield from cursor.peek(2)) == "\\":
            path = yield from cursor.span(_PLAIN)
            is_bare = _DRIVE.match(path) and "\\\\" not in path and not is_json(f'"{path}"')
            is_bare = is_bare and path.isprintable() and bool(cursor.take(1))
            if is_bare and (yield from cursor.peek_past_space()) in (",", "}", "]"):
                self._call.guess()
                return path
        cursor.position = start
        return ""

    def _read_text(self, quote: str, *, is_argument: bool) -> Reading[None]:
        """Up to the closing quote. An argument may hold bare quotes, or have lost its last."""
        cursor, call, start = self._cursor, self._call, self._cursor.position
        is_json_string = self._is_json and quote == '"'
        stops = [quote] if quote == self._raw_quote else [quote, "\\"]
        stops += [",", ")" if self._is_python else "}"] if is_argument else []
        opened_keys = tuple(f"{key}={quote}" for key in call.keys if self._is_python)
        has_quotes = in_pair = False
        escapes: set[bool] = set()

        def write(text: str) -> None:
            # Small models put real line breaks in JSON strings.
            call.is_repaired |= self._is_json and "\n" in text
            escaping(self._sink)(text)

        while stop := (yield from cursor.until(stops, write)):
            at = cursor.position
            cursor.take(len(stop))
            if stop == "\\":
                yield from (
                    self._read_json_escape(escapes) if is_json_string else self._read_escape()
                )
                continue
            if stop != quote:
                if not has_quotes and (yield from self._is_left_open(start, at, quote)):
                    call.guess()
                    cursor.position, self._has_lost_a_quote = at, True
                    return
            elif not is_argument or (not in_pair and (yield from self._ends_argument())):
                return
            elif self._has_lost_a_quote or cursor.since(start).endswith(opened_keys):
                break
            else:
                # Python's templates escape nothing, so there a quote may be an apostrophe.
                is_apostrophe = quote == "'" and cursor.since(at - 1)[0].isalnum()
                has_quotes, in_pair = True, not (in_pair or is_apostrophe)
                call.needs_validation = True
                call.is_repaired |= self._is_json
            write(stop)
        raise MalformedError

    def _ends_argument(self) -> Reading[bool]:
        """Whether the quote that was just read closes its argument."""
        cursor = self._cursor
        if not self._is_python:
            ends = (",", "}", *self._closers[:1], *filter(TAG.search, self._closers))
            is_last = (yield from cursor.sees_any(ends)) or not (
                yield from cursor.peek_past_space()
            )
            return bool(is_last) or (yield from self._sees_key(self._raw_quote))
        ahead = ""
        while len(ahead) < 256 and (character := (yield from cursor.peek(len(ahead)))):
            ahead += character
            if character in "=(]'\"<":
                break
        next_call_or_end = r",?\s*\)\s*([,;\s]*[\w.-]+\(|,?\s*[\]<]|)"
        return bool(re.fullmatch(rf"\s*(,\s*[^\s=,()]+\s*=|{next_call_or_end})", ahead))

    def _is_left_open(self, start: int, end: int, quote: str) -> Reading[bool]:
        """Whether the comma or bracket at `end` is past a string that lacks its closing quote."""
        cursor = self._cursor
        if cursor.since(end) == ",":
            is_past = yield from self._sees_key(quote)
        else:
            is_past = bool(TAG.search(self._ending)) and (yield from self._sees_ending())
        if not is_past:
            return False
        text, depth = cursor.since(start)[:-1], 0
        for bracket in re.findall(r"[(){}]", text):
            if (depth := depth + (1 if bracket in "({" else -1)) < 0:
                return False
        keys = "|".join(map(re.escape, self._unseen)) or "(?!)"
        has_key = re.search(rf",\s*({keys})\s*[:=]", text)
        # A quote of another kind at its end may be the closing one, or the text's own.
        is_unclear = text[-1:] in ("", "'", '"') or (self._is_json and text[-1:].isspace())
        return not (depth or has_key or is_unclear)

    def _sees_ending(self) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.position
        is_end = (yield from cursor.accept(self._ending)) and (yield from cursor.ends_turn())
        cursor.position = start
        return is_end

    def _read_json_escape(self, seen: set[bool]) -> Reading[None]:
        """A stray backslash is itself. Beside real escapes, those could be stray ones too."""
        cursor = self._cursor
        escape = yield from cursor.peek()
        for offset in range(4 if escape == "u" else 0):
            escape += yield from cursor.peek(1 + offset)
        is_real = is_json(f'"\\{escape}"')
        seen |= {is_real} if escape != '"' else set()
        if len(seen) > 1 or escape == "'":
            raise MalformedError
        if not is_real:
            self._call.guess()
        self._sink("\\" + (cursor.take(len(escape)) if is_real else "\\"))

    def _read_escape(self) -> Reading[None]:
        cursor = self._cursor
        kind = yield from cursor.peek()
        if kind in _ESCAPES:
            return escaping(self._sink)(_ESCAPES[cursor.take(1)])
        digits = ""
        for offset in range(_HEX_DIGITS.get(kind, 0)):
            digits += yield from cursor.peek(1 + offset)
        if len(digits) == _HEX_DIGITS.get(kind) and re.fullmatch("[0-9a-fA-F]+", digits):
            return self._sink("\\u" + cursor.take(1 + len(digits))[1:].zfill(4))
        return self._sink("\\\\")
