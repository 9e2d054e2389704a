"""Derives a tool format from a rendering of two calls.

What stands before the first call, between the two and after the second shows which markup belongs
to each call, and which to all of them.
"""

import json
import re
from dataclasses import replace
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.formats import NATIVE_FORMATS
from foredraft.chat.formats.markup import ID, INDEX, MARKER, NAME, SLOT, squeezed
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import TaggedArguments
from foredraft.chat.parsing.parser import ReplyParser, ReplyShape
from foredraft.chat.probing.diff import between, common_prefix, common_suffix, past
from foredraft.chat.probing.renderer import Turn
from foredraft.chat.probing.replies import RESULT, TEXT, Marks, Replies, first_marker
from foredraft.chat.probing.syntaxes import ARGUMENTS, Found, find_arguments, with_nesting
from foredraft.chat.reply import assemble
from foredraft.chat.schema import dump_json, load_arguments

NAMES = ("probe_one", "probe_two")
_IDS = ("probe0001", "probe0002")
_RESULT_WORDS = re.compile("tool|result|response|observation|output", re.IGNORECASE)


def tool_turns(count: int, text: str = "", arguments: dict[str, Any] = ARGUMENTS) -> list[Turn]:
    """A turn with this many calls, and their results."""
    calls, results = [], []
    for name, call_id in zip(NAMES[:count], _IDS, strict=False):
        function = {"name": name, "arguments": arguments, "arguments_text": dump_json(arguments)}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": RESULT, "name": name, "tool_call_id": call_id})
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


def derive_format(
    replies: Replies, marks: Marks, control: ControlTokens
) -> tuple[ToolFormat, Marks] | None:
    """None unless the parser reads the template's own calls back with it."""
    for count in (2, 1):
        rendered, found, _ = replies.render(*tool_turns(count)).partition(RESULT)
        written = replies.as_written(rendered, marks)
        if found and (form := _format(written, marks, control)):
            break
    else:
        return None
    if isinstance(tags := form.arguments, TaggedArguments):
        tags = with_nesting(tags, lambda values: replies.render(*tool_turns(1, "", values)))
        form = replace(form, arguments=tags)
    marks = _with_text_before_calls(replies, form, marks, control)
    stop = tuple(each for each in form.stop if each not in marks.layout.text_closes)
    form = as_known(replace(form, layout=marks.layout, stop=stop))
    parser = ReplyParser(ReplyShape(form, dict.fromkeys(NAMES, {})))  # noqa: RUF024
    calls = assemble([*parser.feed(written), *parser.finish()]).tool_calls
    expected = [(name, ARGUMENTS) for name in NAMES[: 1 + form.parallel]]
    # The text goes on into the first result, which may name its tool.
    read = [(call.name, load_arguments(call.arguments)) for call in calls[: len(expected)]]
    return (form, marks) if read == expected else None


def _format(written: str, marks: Marks, control: ControlTokens) -> ToolFormat | None:
    text = _with_slots(written)
    spans: list[tuple[int, int]] = []
    form = None
    for arguments in find_arguments(text):
        if not (call := _call(text, spans[-1][1] if spans else 0, arguments)):
            return None
        form = form or call[0]
        spans.append(call[1:])
    if form is None or len(spans) > 2:
        return None
    before, after = text[: spans[0][0]].lstrip("\n"), text[spans[-1][1] :]
    closing, stop = _closing(after, marks.ending, control)
    results = MARKER.findall(after.removeprefix(closing).partition(stop)[2] if stop else "")
    markers = (*form.result_markers, *filter(_RESULT_WORDS.search, results))
    form = replace(form, stop=(stop,) * bool(stop), result_markers=tuple(dict.fromkeys(markers)))
    middle = text[spans[0][1] : spans[-1][0]]
    if len(spans) == 1:
        return replace(form, call_open=before, call_close=closing, parallel=False)
    if marks.ending and marks.ending in middle:
        return None
    call_open = common_suffix(before, middle)
    calls_open = before.removesuffix(call_open)
    if calls_open.strip():
        call_open = call_open.lstrip()
        calls_open = before.removesuffix(call_open)
    else:
        calls_open = ""
    middle = middle.removesuffix(call_open)
    call_close = common_prefix(middle, closing, markers=True)
    if not calls_open:
        call_close = call_close.rstrip()
    calls_close = closing.removeprefix(call_close).rstrip()
    return replace(
        form,
        calls_open=calls_open,
        call_open=call_open,
        call_close=call_close,
        separator=middle.removeprefix(call_close),
        calls_close=calls_close,
    )


def _with_slots(text: str) -> str:
    for known, slot in ((NAMES, NAME), (_IDS, ID)):
        text = re.sub("|".join(known), slot, text)
    numbers = re.findall(r"(?<![\w.-])\d(?![\w.-])", text)
    counts = numbers[:2] in (["0", "1"], ["1", "2"])
    return re.sub(r"(?<![\w.-])\d(?![\w.-])", INDEX, text) if counts else text


def _call(text: str, after: int, arguments: Found) -> tuple[ToolFormat, int, int] | None:
    """The markup inside one call, and where that call starts and ends."""
    slot = SLOT.search(text, after, arguments.start)
    if slot is None or NAME not in text[slot.start() : arguments.start]:
        return None
    kind = type(arguments.syntax).__name__.removesuffix("Arguments").lower()
    form = ToolFormat(name=f"derived-{kind}", arguments=arguments.syntax)
    start, end = slot.start(), arguments.end
    brace = text.rfind("{", after, start)
    try:
        fields, brace_end = json.JSONDecoder().raw_decode(text, brace if brace >= 0 else len(text))
    except ValueError:
        fields, brace_end = {}, end
    keys = [[key for key in fields if fields[key] == value] for value in (NAME, ARGUMENTS)]
    if all(keys):
        close = text[end:brace_end]
        form = replace(form, envelope_name=keys[0][0], envelope=keys[1][0], envelope_close=close)
        start, end = brace, brace_end
    name_open, _, name_close = text[start : arguments.start].partition(NAME)
    return replace(form, name_open=name_open, name_close=name_close), start, end


def _closing(after: str, ending: str, control: ControlTokens) -> tuple[str, str]:
    """What closes the last call, and the marker that ends the turn there."""
    if ending and ending in after:
        return after.partition(ending)[0], ending
    # The turn of a call has an ending of its own. It is the last marker that closes nothing.
    for marker in MARKER.finditer(after):
        if not re.match(r"</|\[/|<\w+\|>|.*(end\W*|close\W.*)$", marker[0]):
            return after[: marker.start()], marker[0]
    return after, first_marker(after, control)


def _with_text_before_calls(
    replies: Replies, form: ToolFormat, marks: Marks, control: ControlTokens
) -> Marks:
    if marks.ending and form.opening.lstrip().startswith(marks.ending):
        return marks.closing_text_with(marks.ending)
    layout = marks.layout
    rendered = replies.render(*tool_turns(1, TEXT))
    glue = between(rendered, TEXT, NAMES[0])
    if not layout.answer_open or glue is None:
        return marks
    if closer := first_marker(glue, control):
        opening = replies.as_written(rendered.partition(TEXT)[0], marks)
        opens = (*layout.text_opens, *[opening] * bool(opening.strip()))
        marks = replace(marks, layout=replace(layout, text_opens=opens))
        return marks if past(form.opening, closer) is not None else marks.closing_text_with(closer)
    return replace(marks, layout=replace(layout, restart=glue.removesuffix(form.opening)))


def as_known(form: ToolFormat) -> ToolFormat:
    """An exact match wins over one that differs in white space."""

    def beginning(each: ToolFormat) -> str:
        return each.calls_open + each.head(NAMES[0]) + each.write_arguments(ARGUMENTS).rstrip()

    for compared in (str, squeezed):
        for known in NATIVE_FORMATS:
            if compared(beginning(known)) == compared(beginning(form)):
                return replace(
                    form, name=known.name, text_joins_reasoning=known.text_joins_reasoning
                )
    return form
