"""Reads calls in a model's format, from their first tag to their last.

A call that is not well-formed is repaired if it has one reading. Otherwise it is handed over as it
was written, so that the client refuses it and the model can try again.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from foredraft.chat.formats.markup import ID, MENTION, NAME, TAG, fill
from foredraft.chat.formats.spec import ReplyShape, ToolFormat
from foredraft.chat.formats.syntax import JsonArguments, PythonArguments, TaggedArguments
from foredraft.chat.parsing.cursor import Cursor, MalformedError, Reading
from foredraft.chat.parsing.literals import LiteralReader, is_json
from foredraft.chat.parsing.output import OutputBuffer
from foredraft.chat.parsing.partial_call import PartialCall, fits, keys_of
from foredraft.chat.parsing.tagged import TaggedReader
from foredraft.chat.schema import dump_json, load_json

# For a call in which not even a name can be found.
UNNAMED = "malformed_call"

_OTHER_NAME_KEYS = ("function", "tool", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = re.compile(r"(.*_)?id|type")
_MORE_ARGUMENTS = re.compile(r"""[,\s]*["']|\s*,\s*[\w-]+\s*[:=]|.*"\|?>?\s*[,})]""")
_SPARE_BRACES = re.compile(r"[\s}]*")


def tool_named_in(text: str, tools: Collection[str]) -> str:
    words = (each.removeprefix("functions.") for each in re.findall(r"[\w.-]+", text))
    return next((word for word in words if word in tools), "")


class CallReader:
    """With `is_misplaced`, the calls stand where the format has none, and no grammar held them."""

    def __init__(
        self, cursor: Cursor, shape: ReplyShape, out: OutputBuffer, *, is_misplaced: bool = False
    ) -> None:
        self._cursor = cursor
        self._shape = shape
        self._format = form = shape.format
        self._out = out
        self._is_misplaced = is_misplaced
        self._call = PartialCall(out.arguments)
        self._is_tagged = False
        end = form.arguments.end if isinstance(form.arguments, TaggedArguments) else ""
        closers = (form.call_close.lstrip("}") or end, form.calls_close, *form.layout.text_closes)
        self._closers = [each.strip() for each in closers if each.strip()]
        # Where the last call that failed stopped making sense.
        self.failed_at: int | None = None

    def read(self, trigger: str = "", *, starts_line: bool = False) -> Reading[bool]:
        """Reads the calls after the trigger. False, with nothing consumed, if it began none."""
        cursor, form, start = self._cursor, self._format, self._cursor.position
        if form.channels:
            return (yield from self._read_one(self._read_header))
        is_repaired, is_certain = yield from self._read_trigger(trigger, starts_line=starts_line)
        rest = form.triggers.get(trigger or form.trigger, form.opening)
        is_exact = yield from cursor.accept(rest)
        if trigger and is_exact and (yield from cursor.sees_any(("{", '"name"'))):
            is_certain = True
        may_be_empty = is_exact and trigger and form.calls_close
        if may_be_empty and (yield from cursor.accept(form.calls_close)):
            return True
        # Models fall back on JSON objects, with or without a list around them.
        is_list = (form.envelope or not is_exact) and (yield from cursor.accept("["))
        is_object = bool(form.envelope) or (yield from cursor.sees("{"))
        is_repaired |= bool(is_list) or not is_exact or is_object != bool(form.envelope)
        read_call = self._read_envelope if is_object else self._read_named_call
        has_begun = trigger or is_object or (is_exact and not form.trigger)
        if not (has_begun and (yield from self._read_one(read_call, is_certain, is_repaired))):
            cursor.position = start
            return False
        while self._shape.parallel and (yield from self._read_next(is_object=is_object)):
            pass
        for closer in ("]", form.call_close) * bool(is_list) + (form.calls_close,):
            yield from cursor.accept(closer)
        return True

    def _read_trigger(self, trigger: str, *, starts_line: bool) -> Reading[tuple[bool, bool]]:
        """Whether it was misspelled or doubled, and whether what follows can only be a call."""
        cursor, form = self._cursor, self._format
        cursor.take(len(trigger))
        self._is_tagged = bool(TAG.search(trigger) or trigger.startswith("<"))
        is_prose = bool(MENTION.match((yield from cursor.peek()) + (yield from cursor.peek(1))))
        self._is_misplaced |= is_prose and form.can_mention(trigger)
        is_repaired = trigger not in (form.trigger, *form.other_triggers)
        while self._is_tagged and (yield from cursor.accept(trigger)):
            is_repaired = True
        opens_json = (yield from cursor.peek_past_space()) in ("{", "[")
        return is_repaired, self._is_tagged and (opens_json or (starts_line and not is_prose))

    def _read_next(self, *, is_object: bool) -> Reading[bool]:
        """Reads another call of the same list, if there is one."""
        cursor, form, start = self._cursor, self._format, self._cursor.position
        if is_object:
            # An object after a closed call is a result that the model made up.
            is_closed = cursor.since(max(0, start - 32)).rstrip().endswith(tuple(self._closers))
            separator = yield from cursor.sees_any((form.separator, ",", ";"))
            yield from cursor.accept(separator)
            is_certain = bool(separator) and (yield from cursor.sees("{"))
            found = not is_closed and (yield from self._read_one(self._read_envelope, is_certain))
        else:
            found = bool(form.calls_open or form.separator.strip())
            found = found and (yield from cursor.accept(form.separator + form.call_open))
            found = found and (yield from self._read_one(self._read_named_call))
        if not found:
            cursor.position = start
        return found

    def _read_one(
        self,
        read_call: Callable[[], Reading[None]],
        is_certain: bool = False,
        is_repaired: bool = False,
    ) -> Reading[bool]:
        """With `is_certain`, the text is a call however little of it can be read."""
        cursor, shape, start = self._cursor, self._shape, self._cursor.position
        call = self._call = PartialCall(self._out.arguments)
        call.is_repaired = is_repaired or self._is_misplaced
        try:
            yield from read_call()
            call.check(strict=self._is_misplaced and call.name in shape.strict)
            if call.name not in shape.tools and call.needs_validation:
                raise MalformedError
        except MalformedError:
            is_certain |= self._out.is_streaming or bool(call.name and call.arguments_at)
            if is_certain or (self._is_tagged and call.name in shape.tools):
                yield from self._give_up(start)
                return True
            cursor.position = start
            return False
        if call.name not in shape.tools:
            self._out.end_call("malformed")
        else:
            self._out.end_call("repaired" if call.is_repaired else "parsed")
        return True

    def _give_up(self, start: int) -> Reading[None]:
        cursor, form, call = self._cursor, self._format, self._call
        self.failed_at, cursor.position = cursor.position, call.arguments_at or start
        begun = cursor.position
        closer = yield from cursor.until((*self._closers, *form.triggers))
        if closer not in self._closers or self._out.is_streaming:
            # A call inside this one may be a quotation in one of its arguments.
            closer = yield from cursor.until(())
        written = cursor.since(begun).strip()
        written = written.removesuffix("}") if form.envelope and call.arguments_at else written
        name = call.name or tool_named_in(written, self._shape.tools)
        self._out.fail_call(name or UNNAMED, written)
        cursor.take(len(closer or ""))

    def _read_header(self) -> Reading[None]:
        cursor, channels, start = self._cursor, self._format.channels, self._cursor.position
        assert channels
        yield from cursor.until((channels.header_close, "{", "\n"))
        if not (recipient := re.search(channels.recipient, cursor.since(start))):
            raise MalformedError
        self._call.is_repaired |= not (yield from cursor.accept(channels.header_close))
        self._is_tagged = True
        yield from self._read_body(recipient[1])

    def _read_named_call(self) -> Reading[None]:
        cursor, form, tools = self._cursor, self._format, self._shape.tools
        slots = (yield from cursor.accept_slots(form.name_open)) or {}
        yield from cursor.skip_space()
        stop = re.escape(form.name_close.strip()[:1])
        name = yield from cursor.span(re.compile(rf'[^\s<>"{{\[({stop}]*'))
        if isinstance(tags := form.arguments, TaggedArguments) and name not in tools:
            # Where only a tag parts the name from the first key, they run together without it.
            glued = [
                tool
                for tool, schema in tools.items()
                if name.startswith(tool) and name[len(tool) :] in keys_of(schema)
            ]
            if (
                len(glued) == 1
                and not form.name_close.strip()
                and (yield from cursor.sees(tags.key_close))
            ):
                cursor.position, name = cursor.position - len(name) + len(glued[0]), glued[0]
        # Where every message has a header, one that names a tool is no prose.
        self._is_tagged |= name in tools and bool(form.layout.answer_open)
        # Mistral's models leave their id out at times.
        closing = fill(form.name_close, {NAME: name})
        if ID not in closing or not (yield from cursor.accept(closing.rpartition(ID)[2] or ID)):
            if (found := (yield from cursor.accept_slots(closing))) is not None:
                slots |= found
            elif name in tools and self._is_tagged:
                self._call.guess()
            else:
                raise MalformedError
        yield from self._read_body(name, re.sub("[^0-9A-Za-z]", "", slots.get(ID, ""))[-9:])

    def _read_body(self, name: str, model_id: str = "") -> Reading[None]:
        cursor, form, syntax = self._cursor, self._format, self._format.arguments
        call = self._begin(name, model_id)
        reader: TaggedReader | LiteralReader
        if isinstance(syntax, TaggedArguments):
            reader, openings = (
                TaggedReader(cursor, form, syntax, call),
                [syntax.key_open, syntax.end],
            )
        else:
            reader = LiteralReader(cursor, form, call)
            openings = ["(" if isinstance(syntax, PythonArguments) else "{"]
        if (yield from cursor.sees_any(openings)):
            call.arguments_at = cursor.position
        elif call.takes_text and not call.needs_validation:
            return (yield from self._read_bare_input())
        elif call.name not in self._shape.tools:
            raise MalformedError
        yield from reader.read_arguments()
        return (yield from self._read_close())

    def _read_bare_input(self) -> Reading[None]:
        cursor, form, call = self._cursor, self._format, self._call
        tags = form.arguments if isinstance(form.arguments, TaggedArguments) else None
        call.arguments_at, call.is_repaired = cursor.position, not form.channels
        closers = [*self._closers, *([tags.end] if tags else [])]
        closer = yield from cursor.until((*closers, *form.triggers))
        text = cursor.since(call.arguments_at)
        for each in (tags.end if tags else "", form.call_close, form.calls_close):
            yield from cursor.accept(each)
        following = (*form.triggers, form.call_open, *form.layout.text_closes)
        is_whole = closer in closers or not (closer and (tags or form.call_close))
        is_whole &= (yield from cursor.ends_turn()) or bool((yield from cursor.sees_any(following)))
        if not is_whole or not text.strip() or (tags and tags.value_close.strip() in text):
            raise MalformedError
        if form.name_close.endswith("\n"):
            text = text.removeprefix("\n").removesuffix("\n" if closer else "")
        call.write(dump_json({"input": text}))

    def _read_envelope(self) -> Reading[None]:
        """Keys come in any order, but arguments can stream only once the name is known."""
        cursor, call = self._cursor, self._call
        form = replace(self._format, arguments=JsonArguments(), envelope="arguments")
        argument_keys = (self._format.envelope, *_ARGUMENT_KEYS)
        read_key = LiteralReader(cursor, form, call).read_key
        fields: dict[str, Any] = {}
        is_streamed = False
        yield from cursor.expect("{")
        while not (yield from cursor.sees("}")):
            key = yield from read_key()
            yield from cursor.expect(":")
            if key in ("name", form.envelope_name, *_OTHER_NAME_KEYS) and not call.name:
                call.is_repaired |= key != form.envelope_name
                self._begin((yield from self._read_field(form)))
            elif key in argument_keys and not call.arguments_at:
                call.arguments_at = cursor.position
                if is_streamed := bool(call.name) and (yield from cursor.sees("{")):
                    yield from LiteralReader(cursor, form, call).read_arguments()
                else:
                    fields[""] = yield from self._read_field(form)
            elif _IGNORED_KEYS.fullmatch(key) or (self._is_tagged and not call.arguments_at):
                fields[key] = yield from self._read_field(form)
            else:
                raise MalformedError
            if not (yield from cursor.accept(",")):
                break
        if not (yield from cursor.accept("}")):
            if not ((yield from cursor.sees_any(self._closers)) or (yield from cursor.ends_turn())):
                raise MalformedError
            call.guess()
            call.lacks_brace = True
        self._settle(fields.pop("", None), fields, is_streamed=is_streamed)
        yield from self._read_close()

    def _read_field(self, form: ToolFormat) -> Reading[Any]:
        pieces: list[str] = []
        part = PartialCall(pieces.append)
        yield from LiteralReader(self._cursor, form, part).read_value()
        self._call.is_repaired |= part.is_repaired
        self._call.needs_validation |= part.needs_validation
        return load_json("".join(pieces))

    def _settle(self, arguments: Any, others: dict[str, Any], *, is_streamed: bool) -> None:
        """Finds the name and the arguments among what an object held."""
        call, tools = self._call, self._shape.tools
        if isinstance(arguments, str):
            call.is_repaired = True
            is_object = is_json(arguments) and isinstance(load_json(arguments), dict)
            if is_object or call.takes_text:
                arguments = load_json(arguments) if is_object else {"input": arguments}
        if not call.name and self._format.omits_name and isinstance(arguments, dict) and arguments:
            names = [name for name, schema in tools.items() if fits(arguments, schema, schema)]
            self._begin(names[0] if len(names) == 1 else None)
            call.is_repaired = True
        loose = {
            k: v for k, v in others.items() if k in call.keys or not _IGNORED_KEYS.fullmatch(k)
        }
        if not call.arguments_at and loose:
            call.guess()
            arguments = loose
        elif loose or not (call.arguments_at or call.name in tools):
            raise MalformedError
        if not call.name or not isinstance(arguments, dict | None):
            raise MalformedError
        if not is_streamed:
            call.write(dump_json(arguments or {}))

    def _read_close(self) -> Reading[None]:
        cursor, form, call = self._cursor, self._format, self._call
        if form.call_close.strip() and (yield from cursor.accept(form.call_close)):
            is_closed = bool(TAG.search(form.call_close))
        else:
            is_closed = False
            call.is_repaired |= bool(form.call_close.strip())
            call.lacks_brace |= form.call_close.startswith("}")
        if is_closed or isinstance(form.arguments, TaggedArguments):
            return
        start = cursor.position
        if "}" in (yield from cursor.span(_SPARE_BRACES)):
            call.guess()
            start = cursor.position
        # More of the arguments here means that a bracket closed them too soon.
        yield from cursor.accept((yield from cursor.sees_any((form.separator, ",", ";"))))
        yield from cursor.skip_space()
        if not (yield from cursor.sees_any(("{", *form.triggers, *form.result_markers))):
            yield from cursor.until(("\n", "(", *self._closers, *form.triggers))
        if _MORE_ARGUMENTS.match(cursor.since(start)):
            raise MalformedError
        cursor.position = start
        yield from cursor.accept(form.call_close)

    def _begin(self, name: object, model_id: str = "") -> PartialCall:
        if not isinstance(name, str) or not name:
            raise MalformedError
        call, tools = self._call, self._shape.tools
        call.name = name if name in tools else name.removeprefix("functions.")
        call.schema = tools.get(call.name, {})
        self._out.begin_call(call.name, model_id)
        return call
