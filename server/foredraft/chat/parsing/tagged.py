"""Reads arguments that stand between tags, and hands them on as JSON while they arrive."""

import re
from collections.abc import Sequence

from foredraft.chat.formats.markup import KEY, TAG, fill
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import TaggedArguments
from foredraft.chat.parsing.boundaries import BoundarySearch, damaged_key
from foredraft.chat.parsing.cursor import Cursor, MalformedError, Reading, Sink, words
from foredraft.chat.parsing.literals import MAX_DEPTH, escaping, literal_as_json
from foredraft.chat.parsing.partial_call import PartialCall
from foredraft.chat.schema import (
    Schema,
    dump_json,
    has_type,
    load_json,
    objects,
    property_variants,
    variants,
)

_PLAIN_KEY = re.compile(r"""[^<>"']+""")


class TaggedReader:
    def __init__(
        self, cursor: Cursor, form: ToolFormat, tags: TaggedArguments, call: PartialCall
    ) -> None:
        self._cursor = cursor
        self._form = form
        self._tags = tags
        self._call = call
        self._root = call.schema
        self._unseen = call.keys
        self._next_calls = (*form.triggers, form.separator + form.call_open)

    def read_arguments(self) -> Reading[None]:
        owners = objects(self._root, self._root)
        yield from self._read_pairs(owners, self._tags.end, depth=0, is_list=False)

    def _read_pairs(
        self, owners: Sequence[Schema], end: str, *, depth: int, is_list: bool
    ) -> Reading[None]:
        sink, given = self._call.write, set[str]()
        if depth > MAX_DEPTH:
            raise MalformedError
        sink("[" if is_list else "{")
        while not (yield from self._accept_end(end, depth)):
            key, is_string = yield from self._read_key()
            if is_list:
                options = [v for each in owners for v in variants(each.get("items"), self._root)]
            elif key in given:
                raise MalformedError
            else:
                options = property_variants(owners, key, self._root)
            if is_string:
                options = [{"type": "string"}]
            elif is_string is False:
                options = [each for each in options if each.get("type") != "string"]
            sink((", " if given else "") + ("" if is_list else f"{dump_json(key)}: "))
            given.add(key)
            self._unseen = [each for each in self._unseen if depth or each != key]
            yield from self._read_value(key, options, end, depth)
        sink("]" if is_list else "}")

    def _accept_end(self, end: str, depth: int) -> Reading[bool]:
        cursor, form = self._cursor, self._form
        if (yield from cursor.accept(end)):
            return True
        beyond = (form.call_close, form.calls_close, *self._next_calls)
        if depth or not ((yield from cursor.sees_any(beyond)) or (yield from cursor.ends_turn())):
            return False
        self._call.guess()
        return True

    def _read_key(self) -> Reading[tuple[str, bool | None]]:
        """The key, and whether its value is a string, where the format says so."""
        cursor, tags, start = self._cursor, self._tags, self._cursor.position
        pieces: list[str] = []
        if (yield from cursor.accept(tags.key_open)):
            yield from cursor.until((words(tags.key_close)[0], "\n"), pieces.append)
        key = "".join(pieces)
        is_sound = key in self._unseen or _PLAIN_KEY.fullmatch(key)
        closes = filter(None, (tags.key_close, tags.json_key_close)) if is_sound else ()
        for close in closes:
            if (yield from cursor.accept_slots(close)) is None:
                continue
            if close.endswith("\n") and (yield from cursor.peek()) == "\n":
                cursor.take(1)
            elif close.endswith(">\n") and (yield from cursor.accept(">")):
                # The bracket is doubled, or it begins a value that lacks its line break.
                raise MalformedError
            while TAG.fullmatch(last := words(close)[-1]) and (yield from cursor.accept(last)):
                self._call.guess()
            return key, close == tags.key_close if tags.json_key_close else None
        cursor.position = start
        if not self._unseen:
            raise MalformedError
        if not (found := damaged_key(tags, self._unseen).match((yield from cursor.rest()))):
            raise MalformedError
        self._call.guess()
        cursor.take(found.end())
        return found["key"], None

    def _read_value(self, key: str, options: list[Schema], end: str, depth: int) -> Reading[None]:
        cursor, tags, sink = self._cursor, self._tags, self._call.write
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
            yield from self._read_text(key, close, end, escaping(sink))
            sink('"')
        else:
            pieces: list[str] = []
            yield from self._read_text(key, close, end, pieces.append)
            value = _typed("".join(pieces), options)
            # The model itself has said that this is no string.
            self._call.needs_validation |= bool(tags.json_key_close) and value.startswith('"')
            sink(value)

    def _read_text(self, key: str, close: str, end: str, sink: Sink) -> Reading[None]:
        """A value streams up to its first markup. Unless that plainly ends it, the rest waits."""
        cursor, form, tags, call = self._cursor, self._form, self._tags, self._call
        if tags.raw_open and (yield from cursor.accept(tags.raw_open)):
            yield from cursor.until((tags.raw_close + close,), sink)
            return (yield from cursor.expect(tags.raw_close + close))
        start = cursor.position
        markup = (close, tags.key_open, tags.end, form.call_close, form.call_open, *form.triggers)
        stops = [each.strip() for each in markup if each.strip()]
        stop = yield from cursor.until((*stops, *("\n" + each for each in stops)), sink)
        before, at = cursor.since(start), cursor.position
        if tags.raw_open and tags.raw_open in before:
            raise MalformedError
        if stop and stop.strip() == close.strip():
            cursor.take(len(stop))
            if (yield from self._is_plain_close(close, end)):
                return sink("" if close.startswith("\n") else stop.removesuffix(close))
        if end != tags.end:
            raise MalformedError
        cursor.position = at
        text = yield from cursor.rest()
        cursor.take(len(text))
        required = [each for each in call.required if each in self._unseen]
        search = BoundarySearch(text, form, tags, self._unseen, required)
        found = search.best(key, before, is_cut=cursor.is_cut)
        call.is_repaired |= found.is_repaired
        call.needs_validation |= found.is_repaired or found.strays > 0
        cursor.position = at + found.resume
        return sink(text[found.start : found.end])

    def _is_plain_close(self, close: str, end: str) -> Reading[bool]:
        """Whether a key follows, or the end of the call and then nothing but other calls."""
        cursor, form, start = self._cursor, self._form, self._cursor.position
        if not (yield from cursor.accept(end)):
            return not (yield from cursor.sees(close)) and (
                yield from cursor.sees(self._tags.key_open)
            )
        yield from cursor.accept(form.call_close)
        yield from cursor.accept(form.calls_close)
        # A call that may be a quotation counts only if nothing follows it, so it need not wait.
        is_plain = bool(end != self._tags.end or cursor.limit) or not (
            yield from cursor.peek_past_space()
        )
        is_plain = is_plain or bool((yield from cursor.sees_any(self._next_calls)))
        cursor.position = start
        return is_plain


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
