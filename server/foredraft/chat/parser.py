"""Generated text to reasoning, content and tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.chat.arguments import parse, read_arguments, read_json
from foredraft.chat.cursor import Cursor, MalformedError, Reading, Sink
from foredraft.chat.formats.spec import Channels, Reasoning, ToolFormat
from foredraft.chat.outbox import Outbox
from foredraft.chat.reply import ReplyPart
from foredraft.chat.schema import Schema, dump_json

_NAME = re.compile(r'[^\s<>"{\[]*')
_ID = re.compile(r"[0-9A-Za-z]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class ReplyShape:
    """What a prompt leads its reply to look like."""

    format: ToolFormat
    # The schemas of the tools that may be called, by name.
    tools: Mapping[str, Schema] = field(default_factory=dict)
    parallel: bool = True
    reasoning: Reasoning | None = None
    # The prompt has opened the reasoning.
    in_reasoning: bool = False
    # The prompt ends inside the answer.
    in_answer: bool = False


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
        cursor, shape = self._cursor, self._shape
        triggers = (self._format.trigger,) if shape.tools and self._format.trigger else ()
        tags = None if shape.in_answer else shape.reasoning
        if tags and ((yield from cursor.accept(tags.open)) or shape.in_reasoning):
            stops = (tags.close, *(triggers if self._format.interrupts_reasoning else ()))
            while (
                not self.calls and (yield from cursor.until(stops, self._out.reasoning)) in triggers
            ):
                yield from self._attempt(self._read_calls(), self._out.reasoning)
            yield from cursor.accept(tags.close)
        if shape.tools and not triggers and (yield from cursor.sees("{")):
            yield from self._attempt(self._read_calls(), self._out.content)
        while not self._has_its_one_call() and (
            yield from cursor.until(triggers, self._out.content)
        ):
            yield from self._attempt(self._read_calls(), self._out.content)

    def _read_channels(self, channels: Channels) -> Reading[None]:
        cursor, end = self._cursor, channels.reasoning.close
        if self._shape.in_reasoning or self._shape.in_answer:
            sink = self._out.reasoning if self._shape.in_reasoning else self._out.content
            yield from cursor.until((end,), sink)
        while not self._has_its_one_call():
            yield from cursor.accept(end)
            yield from cursor.accept(channels.restart)
            header: list[str] = []
            if (yield from cursor.sees("<|")) or (yield from cursor.sees("to=")):
                cursor.taken()
                if not (yield from cursor.until((channels.header_close,), header.append)):
                    return self._out.content("".join(header))
                cursor.take(len(channels.header_close))
            sink = self._out.content
            if recipient := re.search(channels.recipient, "".join(header)):
                yield from self._attempt(self._read_body(recipient[1]), sink, recipient[0] + " ")
            elif channels.reasoning_channel in "".join(header):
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

    def _read_calls(self) -> Reading[None]:
        cursor, form = self._cursor, self._format
        if not (yield from cursor.accept(form.calls_open + form.call_open)):
            cursor.take(len(form.trigger))
            # A list of one is often written without its brackets.
            if not form.envelope:
                raise MalformedError
        elif form.calls_close and (yield from cursor.accept(form.calls_close)):
            return
        while True:
            yield from self._read_envelope() if form.envelope else self._read_named_call()
            yield from cursor.accept(form.call_close)
            cursor.taken()
            if not form.calls_open or self._has_its_one_call():
                return
            if not (yield from cursor.accept(form.separator + form.call_open)):
                break
        if not (yield from cursor.accept(form.calls_close)):
            yield from cursor.accept(form.calls_close.removeprefix("]"))

    def _read_named_call(self) -> Reading[None]:
        cursor, form = self._cursor, self._format
        yield from cursor.skip_space()
        name = yield from cursor.span(_NAME)
        model_id = ""
        if form.id_open and (yield from cursor.accept(form.id_open)):
            model_id = (yield from cursor.span(_ID))[-9:]
        yield from cursor.expect(form.name_close)
        yield from self._read_body(name, model_id)

    def _read_body(self, name: str, model_id: str = "") -> Reading[None]:
        schema = self._begin(name, model_id)
        yield from read_arguments(self._cursor, self._format.arguments, schema, self._out.arguments)
        self._out.end_call()

    def _read_envelope(self) -> Reading[None]:
        """Keys come in any order, but arguments can stream only once the name is known."""
        cursor = self._cursor
        named = streamed = False
        arguments: Any = None
        yield from cursor.expect("{")
        while True:
            key = yield from read_json(cursor)
            yield from cursor.expect(":")
            if key == "name" and not named:
                self._begin((yield from read_json(cursor)))
                named = True
            elif key in _ARGUMENT_KEYS and not streamed:
                if named and (yield from cursor.sees("{")):
                    yield from read_json(cursor, self._out.arguments)
                    streamed = True
                elif not (yield from cursor.accept("null")):
                    arguments = yield from read_json(cursor)
            elif key in ("id", "type"):
                yield from read_json(cursor)
            else:
                raise MalformedError
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")
        arguments = parse(arguments) if isinstance(arguments, str) else arguments
        if not named or not isinstance(arguments, dict | None):
            raise MalformedError
        if not streamed:
            self._out.arguments(dump_json(arguments or {}))
        self._out.end_call()

    def _begin(self, name: object, model_id: str = "") -> Schema:
        if not isinstance(name, str) or name not in self._shape.tools:
            raise MalformedError
        self._out.begin_call(name, model_id)
        return self._shape.tools[name]
