"""Generated text to reasoning, content and tool calls."""

import re
from collections.abc import Sequence

from foredraft.chat.formats.markup import TAG, squeezed
from foredraft.chat.formats.spec import Channels, Reasoning, ReplyShape
from foredraft.chat.parsing.calls import CallReader, tool_named_in
from foredraft.chat.parsing.cursor import Cursor, Reading
from foredraft.chat.parsing.output import OutputBuffer
from foredraft.chat.reply import CallOutcome, ReplyPart
from foredraft.sampling.trigger import is_quoted

__all__ = ["ReplyParser", "ReplyShape"]

_FENCE = re.compile(r"(?m)(`{3,}|^ *~{3,})(\w?)")
_WORD_OF_SENTENCE = re.compile(r"\b\w++ (?=[A-Za-z])")
_JUST_FENCED = re.compile(r"[^\n]*\n?\s*")
_ENVELOPE = '{"name"'


def _open_quote(prose: str) -> tuple[str, bool]:
    """What closes the code that the prose ends in, and whether that code has only just begun."""
    fence, end, fences = "", 0, list(_FENCE.finditer(prose))
    for found in fences:
        if not fence:
            fence, end = found[1].strip(), found.end()
        elif found[1].strip().startswith(fence) and not found[2]:
            fence, end = "", found.end()
    if fence:
        return fence, bool(_JUST_FENCED.fullmatch(prose, end))
    line = prose[end:].rpartition("\n")[2]
    if line.count("`") % 2:
        return "`", line.endswith("`")
    # A grammar counts fences more simply, and holds no call where it sees an open one.
    is_unheld = prose.endswith("`") or sum("`" in found[1] for found in fences) % 2
    return "```" if is_unheld else "", False


class ReplyParser:
    """Reads one choice. The parts join to the same reply however the text is split."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._format = shape.format
        self._cursor = Cursor()
        self._out = OutputBuffer(
            trim_start=shape.reasoning is not None and not shape.in_answer,
            expects_calls=bool(shape.tools),
        )
        channels = shape.format.channels
        ways = channels.call_openings if channels else shape.format.triggers
        self._triggers = tuple(ways) if shape.tools else ()
        self._reading = self._read_channels(channels) if channels else self._read_reply()

    @property
    def outcomes(self) -> Sequence[CallOutcome]:
        """One for each call that has ended."""
        return self._out.outcomes

    def feed(self, text: str) -> list[ReplyPart]:
        self._cursor.add(text)
        next(self._reading, None)
        return self._out.collect()

    def finish(self, *, is_cut: bool = False) -> list[ReplyPart]:
        """Hands over what was held back. `is_cut`: a limit or a stop string ended the text."""
        self._cursor.finish(is_cut=is_cut)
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
        while (yield from self._read_prose(self._format.layout.text_closes)):
            yield from self._begin_message()

    def _read_reasoning(self, tags: Reasoning) -> Reading[bool]:
        return (yield from self._read_prose((tags.close,), is_reasoning=True))

    def _begin_message(self) -> Reading[None]:
        cursor, form, tags = self._cursor, self._format, self._shape.reasoning
        yield from cursor.accept(form.layout.restart)
        while tags and form.layout.answer_open and (yield from cursor.accept(tags.open)):
            yield from self._read_reasoning(tags)
            yield from cursor.accept(form.layout.restart)
        if opening := (yield from cursor.sees_any(form.layout.text_opens)):
            yield from cursor.accept(opening)
            cursor.take(opening.endswith("\n") and (yield from cursor.peek()) == "\n")
        elif self._shape.tools and not self._has_its_one_call():
            if not form.trigger or form.omits_trigger:
                reader = CallReader(cursor, self._shape, self._out, is_misplaced=bool(form.trigger))
                yield from reader.read()
            elif not self.outcomes and (yield from cursor.sees_any(("{", "[{"))):
                start = cursor.position
                if not (yield from self._read_last_calls("", "", must_be_offered=True)):
                    cursor.position = start

    def _read_channels(self, channels: Channels) -> Reading[None]:
        cursor, shape, tags = self._cursor, self._shape, channels.reasoning
        if shape.in_reasoning or shape.in_answer:
            yield from self._read_prose((tags.close,), is_reasoning=shape.in_reasoning)
        while not self._has_its_one_call():
            yield from cursor.accept(self._format.layout.restart)
            header, start = "", cursor.position
            is_header = yield from cursor.sees_any(("<|", "to="))
            if is_header and not (
                shape.tools and (yield from CallReader(cursor, shape, self._out).read())
            ):
                if not (yield from cursor.until((channels.header_close,))):
                    return self._out.content(cursor.since(start))
                header = squeezed(cursor.since(start))
                cursor.take(len(channels.header_close))
            is_reasoning = channels.reasoning_channel in header
            if not (yield from self._read_prose((tags.close,), is_reasoning=is_reasoning)):
                break
        return None

    def _read_prose(self, ends: Sequence[str], *, is_reasoning: bool = False) -> Reading[bool]:
        """Reads text and the calls in it. True if one of `ends` closed it."""
        cursor, form, start = self._cursor, self._format, self._cursor.position
        sink = self._out.reasoning if is_reasoning else self._out.content
        is_closable = self._triggers and form.envelope and TAG.fullmatch(form.call_close.strip())
        unopened = (_ENVELOPE,) if is_closable and not is_reasoning else ()
        while not self._has_its_one_call():
            results = (*form.result_markers, *form.stop) if self.outcomes else ()
            stops = (*self._triggers, *ends, *results, *(() if self.outcomes else unopened))
            stop = (yield from cursor.until(stops, sink)) or ""
            prose, at = cursor.since(start), cursor.position
            if self.outcomes and (name := self._headless_call(prose)):
                # A call after it may be a quotation in one of its arguments.
                self._out.fail_call(name, prose.strip())
                break
            if stop in ends:
                cursor.take(len(stop))
                if not (is_reasoning and is_quoted(prose)):
                    return True
            elif stop in unopened and stop not in self._triggers:
                if (yield from self._read_unopened_call(prose)):
                    start = cursor.position
                    continue
            elif stop not in self._triggers:
                break
            elif (yield from self._read_calls(stop, prose, ends[0] if is_reasoning else "")):
                start = cursor.position
                continue
            cursor.position = max(cursor.position, at + len(stop))
            sink(cursor.since(at))
        return False

    def _read_calls(self, trigger: str, prose: str, reasoning_close: str) -> Reading[bool]:
        """False if what it consumed is prose: a mention of the markup, a draft or a quotation."""
        closer, is_example = _open_quote(prose)
        starts_line = not prose.rpartition("\n")[2].strip()
        channels = self._format.channels
        if limit := reasoning_close or closer or (channels.reasoning.close if channels else ""):
            return (
                yield from self._read_last_calls(
                    trigger, limit, starts_line=starts_line, is_example=is_example
                )
            )
        reader = CallReader(self._cursor, self._shape, self._out)
        return (yield from reader.read(trigger, starts_line=starts_line))

    def _read_unopened_call(self, prose: str) -> Reading[bool]:
        """A line of JSON that names an offered tool is a call if the closing tag follows it."""
        if prose.rpartition("\n")[2].strip() or _open_quote(prose)[0]:
            return False
        cursor, out, start = self._cursor, self._out.tentative(), self._cursor.position
        if (yield from CallReader(cursor, self._shape, out, is_misplaced=True).read()):
            is_closed = cursor.since(start).rstrip().endswith(self._format.call_close.strip())
            if is_closed and out.calls_only(self._shape.tools):
                self._out.adopt(out)
                return True
        cursor.position = start
        return False

    def _read_last_calls(
        self,
        trigger: str,
        limit: str,
        *,
        starts_line: bool = False,
        is_example: bool = False,
        must_be_offered: bool = False,
    ) -> Reading[bool]:
        """Calls in reasoning, in code or without their tags count only if they end the turn."""
        cursor, out, tags = self._cursor, self._out.tentative(), self._shape.reasoning
        reader = CallReader(cursor, self._shape, out, is_misplaced=True)
        cursor.stop_at(limit)
        found = yield from reader.read(trigger, starts_line=starts_line)
        while found and (following := (yield from cursor.sees_any(self._triggers))):
            yield from cursor.skip_space()
            found = yield from reader.read(following, starts_line=True)
        cursor.stop_at("")
        end, failed_at = cursor.position, reader.failed_at
        if failed_at is not None and any(
            each in cursor.since(failed_at) for each in self._triggers[:1]
        ):
            # The model left a draft unfinished, and began again.
            cursor.position = failed_at
            return False
        closers = (tags.close if tags else "", *self._format.layout.text_closes)
        yield from cursor.accept((yield from cursor.sees_any(closers if found else ())))
        is_allowed = not must_be_offered or out.calls_only(self._shape.tools)
        if found and not is_example and (yield from cursor.ends_turn()) and is_allowed:
            self._out.adopt(out)
            return True
        cursor.position = end
        return False

    def _headless_call(self, text: str) -> str:
        """The tool of a later call whose opening is damaged, which would be dropped as prose."""
        end = max(map(text.rfind, (*TAG.findall(self._format.markup), '": {', '="')))
        unquoted = text[: max(end, 0)].partition("`")[0]
        return tool_named_in(_WORD_OF_SENTENCE.sub("", unquoted), self._shape.tools)

    def _has_its_one_call(self) -> bool:
        return bool(self.outcomes) and not self._shape.parallel
