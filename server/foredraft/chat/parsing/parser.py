"""Generated text to reasoning, content and tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.chat.formats.markup import ID, NAME, fill, squeezed
from foredraft.chat.formats.spec import Channels, Reasoning, ToolFormat
from foredraft.chat.parsing.arguments import read_arguments
from foredraft.chat.parsing.cursor import Cursor, MalformedError, Reading, Sink
from foredraft.chat.parsing.literals import parse, read_json, read_literal
from foredraft.chat.parsing.outbox import Outbox
from foredraft.chat.reply import ReplyPart
from foredraft.chat.schema import Schema, dump_json, mapped, objects, required

_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = re.compile(r"(.*_)?id|type")


def _name_before(character: str) -> re.Pattern[str]:
    return re.compile(rf'[^\s<>"{{\[({re.escape(character)}]*')


@dataclass(frozen=True)
class ReplyShape:
    """What a prompt leads its reply to look like."""

    format: ToolFormat
    # The schemas of the tools that may be called, by name and in their normal form.
    tools: Mapping[str, Schema] = field(default_factory=dict)
    parallel: bool = True
    reasoning: Reasoning | None = None
    # The prompt has opened the reasoning.
    in_reasoning: bool = False
    # The prompt ends inside the answer.
    in_answer: bool = False
    # The prompt leaves it to the model whether to open the reasoning.
    may_reason: bool = False
    # A grammar holds the calls, so only those count that begin where it can see them: with their
    # tag, and outside the reasoning.
    has_strict_calls: bool = False

    @property
    def reasoning_ends(self) -> tuple[str, ...]:
        """The closing tag, and then what else ends the reasoning."""
        if (tags := self.reasoning) is None:
            return ()
        interrupts = self.format.interrupts_reasoning or tags.holds_calls
        calls = interrupts and self.tools and self.format.trigger and not self.has_strict_calls
        return (tags.close, self.format.trigger) if calls else (tags.close,)


class ReplyParser:
    """Reads one choice. The parts join to the same reply however the text is split."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._format = shape.format
        self._cursor = Cursor()
        self._out = Outbox(
            trim_start=shape.reasoning is not None and not shape.in_answer,
            expects_calls=bool(shape.tools),
        )
        channels = shape.format.channels
        self._reading = self._read_channels(channels) if channels else self._read_reply()

    @property
    def calls(self) -> int:
        """How many calls have been handed over."""
        return self._out.calls

    def feed(self, text: str) -> list[ReplyPart]:
        self._cursor.add(text)
        next(self._reading, None)
        return self._out.collect()

    def finish(self) -> list[ReplyPart]:
        """Hands over whatever was held back."""
        self._cursor.ended = True
        next(self._reading, None)
        self._out.end()
        return self._out.collect()

    def _read_reply(self) -> Reading[None]:
        shape = self._shape
        tags = None if shape.in_answer else shape.reasoning
        if tags and ((yield from self._cursor.accept(tags.open)) or shape.in_reasoning):
            yield from self._read_reasoning(tags)
        if not shape.in_answer:
            yield from self._begin_message()
        while (yield from self._read_text()):
            yield from self._begin_message()

    def _read_reasoning(self, tags: Reasoning) -> Reading[None]:
        cursor, sink = self._cursor, self._out.reasoning
        stops = self._shape.reasoning_ends
        while not self.calls and (stop := (yield from cursor.until(stops, sink))) in stops[1:]:
            yield from self._attempt(self._read_calls(stop or ""), sink)
        yield from cursor.accept(tags.close)

    def _begin_message(self) -> Reading[None]:
        cursor, form, tags = self._cursor, self._format, self._shape.reasoning
        yield from cursor.accept(form.layout.restart)
        while tags and form.layout.answer_open and (yield from cursor.accept(tags.open)):
            yield from self._read_reasoning(tags)
            yield from cursor.accept(form.layout.restart)
        if self._shape.tools and not self._has_its_one_call():
            if not form.trigger:
                yield from self._attempt(self._read_calls(""), cursor.put_back)
            elif form.omits_trigger and not self._shape.has_strict_calls:
                yield from self._attempt(self._read_calls_after_trigger(), cursor.put_back)
        for opening in form.layout.text_opens:
            if (yield from cursor.accept(opening)):
                cursor.take(opening.endswith("\n") and (yield from cursor.peek()) == "\n")
                break

    def _read_text(self) -> Reading[bool]:
        """Reads text and the calls in it. True if it was closed, so that a message may follow."""
        cursor, form = self._cursor, self._format
        triggers = form.ways_in if self._shape.tools else {}
        while not self._has_its_one_call():
            results = form.result_markers if self.calls else ()
            stops = (*triggers, *form.layout.text_closes, *results)
            stop = yield from cursor.until(stops, self._out.content)
            if stop in form.layout.text_closes:
                cursor.take(len(stop))
                return True
            if stop not in triggers:
                break
            yield from self._attempt(self._read_calls(stop), self._out.content)
        return False

    def _read_channels(self, channels: Channels) -> Reading[None]:
        cursor, end = self._cursor, channels.reasoning.close
        if self._shape.in_reasoning or self._shape.in_answer:
            sink = self._out.reasoning if self._shape.in_reasoning else self._out.content
            yield from cursor.until((end,), sink)
        while not self._has_its_one_call():
            yield from cursor.accept(end)
            yield from cursor.accept(self._format.layout.restart)
            header: list[str] = []
            if (yield from cursor.sees("<|")) or (yield from cursor.sees("to=")):
                cursor.taken()
                if not (yield from cursor.until((channels.header_close,), header.append)):
                    return self._out.content("".join(header))
                cursor.take(len(channels.header_close))
            sink = self._out.content
            if recipient := re.search(channels.recipient, "".join(header)):
                yield from self._attempt(self._read_body(recipient[1]), sink, recipient[0] + " ")
            elif channels.reasoning_channel in squeezed("".join(header)):
                sink = self._out.reasoning
            if not (yield from cursor.until((end,), sink)):
                return
        return None

    def _has_its_one_call(self) -> bool:
        return self.calls > 0 and not self._shape.parallel

    def _attempt(self, reading: Reading[None], otherwise: Sink, prefix: str = "") -> Reading[None]:
        """Reads calls. What turns out not to be one goes to `otherwise` as it was written."""
        self._cursor.taken()
        try:
            yield from reading
        except MalformedError:
            text = self._cursor.taken()
            if self._out.retract_call():
                otherwise(prefix + text)

    def _read_calls(self, trigger: str) -> Reading[None]:
        self._cursor.take(len(trigger))
        yield from self._read_calls_after_trigger(trigger)

    def _read_calls_after_trigger(self, trigger: str | None = None) -> Reading[None]:
        cursor, form = self._cursor, self._format
        rest = form.ways_in.get(form.trigger if trigger is None else trigger, form.opening)
        if not (yield from cursor.accept(rest)):
            # A list of one is often written without its brackets.
            if not form.envelope:
                raise MalformedError
        elif trigger and form.calls_close and (yield from cursor.accept(form.calls_close)):
            return
        while True:
            yield from self._read_envelope() if form.envelope else self._read_named_call()
            yield from cursor.accept(form.call_close)
            cursor.taken()
            following = form.separator + form.call_open
            if self._has_its_one_call() or not (form.calls_open or form.separator.strip()):
                return
            if not (yield from cursor.accept(following)):
                return

    def _read_named_call(self) -> Reading[None]:
        cursor, form = self._cursor, self._format
        slots = yield from cursor.read_slots(form.name_open)
        yield from cursor.skip_space()
        name = yield from cursor.span(_name_before(form.name_close.strip()[:1]))
        # Mistral's models leave their id out at times.
        closing = fill(form.name_close, {NAME: name})
        if ID not in closing or not (yield from cursor.accept(closing.rpartition(ID)[2] or ID)):
            slots |= yield from cursor.read_slots(closing)
        yield from self._read_body(name, re.sub("[^0-9A-Za-z]", "", slots.get(ID, ""))[-9:])

    def _read_body(self, name: str, model_id: str = "") -> Reading[None]:
        schema = self._begin(name, model_id)
        yield from read_arguments(self._cursor, self._format.arguments, schema, self._out.arguments)
        self._out.end_call()

    def _read_envelope(self) -> Reading[None]:
        """Keys come in any order, but arguments can stream only once the name is known."""
        cursor, form = self._cursor, self._format
        named = streamed = False
        arguments: Any = None
        yield from cursor.expect("{")
        while True:
            key = yield from read_json(cursor)
            yield from cursor.expect(":")
            if key in ("name", form.envelope_name) and not named:
                self._begin((yield from read_json(cursor)))
                named = True
            elif key in (form.envelope, *_ARGUMENT_KEYS) and not streamed:
                if named and (yield from cursor.sees("{")):
                    yield from read_json(cursor, self._out.arguments)
                    streamed = True
                elif not (yield from cursor.accept("null")):
                    arguments = yield from read_json(cursor)
            elif isinstance(key, str) and _IGNORED_KEYS.fullmatch(key):
                yield from read_literal(cursor, "", lambda _: None)
            else:
                raise MalformedError
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")
        arguments = parse(arguments) if isinstance(arguments, str) else arguments
        if not named and form.omits_name and isinstance(arguments, dict) and arguments:
            self._begin(self._only_tool_taking(arguments))
            named = True
        if not named or not isinstance(arguments, dict | None):
            raise MalformedError
        if not streamed:
            self._out.arguments(dump_json(arguments or {}))
        self._out.end_call()

    def _only_tool_taking(self, arguments: Mapping[str, Any]) -> str | None:
        names = {
            name
            for name, schema in self._shape.tools.items()
            for owner in objects(schema, schema)
            if {*required(owner)} <= arguments.keys() <= mapped(owner, "properties").keys()
        }
        return names.pop() if len(names) == 1 else None

    def _begin(self, name: object, model_id: str = "") -> Schema:
        if isinstance(name, str) and name not in self._shape.tools:
            name = name.removeprefix("functions.")
        if not isinstance(name, str) or name not in self._shape.tools:
            raise MalformedError
        self._out.begin_call(name, model_id)
        return self._shape.tools[name]
