"""Derives how a template marks a reply's reasoning, its text and its end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.formats import ANSWER_TAGS, REASONING_TAGS
from foredraft.chat.formats.markup import MARKER, TAG
from foredraft.chat.formats.spec import Layout, Reasoning
from foredraft.chat.probing.diff import between, common_prefix, past, past_any
from foredraft.chat.probing.renderer import Renderer, Turn, with_reasoning

QUESTION, REASONING, TEXT, RESULT = "@question", "@reasoning", "@text", "@result"
_NEXT = "@next"
_ANSWER: Turn = {"role": "assistant", "content": TEXT}


@dataclass(frozen=True)
class Marks:
    reasoning: Reasoning | None
    layout: Layout
    # The marker that closes a turn, and all that stands between a reply and the user's next text.
    ending: str = ""
    next_turn: str = ""

    @property
    def stop(self) -> str:
        """An ending that also closes messages inside a reply does not show that it is over."""
        is_final = self.ending and self.ending not in self.layout.text_closes
        return self.ending if is_final else self.next_turn

    def closing_text_with(self, marker: str) -> "Marks":
        closes = tuple(dict.fromkeys((*self.layout.text_closes, marker)))
        return replace(self, layout=replace(self.layout, text_closes=closes))


class Replies:
    """Renders what follows one question, with reasoning switched on."""

    def __init__(
        self, renderer: Renderer, tools: Sequence[Turn], switches: Sequence[dict[str, Any]]
    ) -> None:
        self._renderer = renderer
        self._tools = tools
        self._on = switches[0]
        # What the template writes between the question and the reply, under each switch.
        self._prompts = [self._after_question([], True, switch) for switch in switches]
        self._answered = self.render(_ANSWER, generation=False)

    def render(self, *turns: Turn, generation: bool = True) -> str:
        return self._after_question(turns, generation, self._on)

    def as_written(self, rendered: str, marks: Marks) -> str:
        """The part that a model writes, from its first call or its first word on."""
        head = max((common_prefix(rendered, each) for each in self._prompts), key=len)
        if rendered.startswith(before_text := self._answered.partition(TEXT)[0]):
            head = max(head, before_text, key=len)
        tags, layout = marks.reasoning, marks.layout
        empties = [*layout.text_opens, *layout.text_closes, layout.restart]
        rest = past_any(rendered[len(head) :], [tags.open, tags.close] if tags else [])
        return past_any(rest, empties) if layout.answer_open else rest

    def marks(self, source: str, call: Turn, control: ControlTokens) -> Marks:
        answer, last = _ANSWER, self._answered
        earlier = self.render(answer, {"role": "user", "content": _NEXT})
        reasoned = self.render(with_reasoning(answer, REASONING), generation=False)
        if REASONING not in reasoned:
            # Some templates keep reasoning only during a tool loop.
            result = {
                "role": "tool",
                "content": RESULT,
                "tool_call_id": call["tool_calls"][0]["id"],
            }
            reasoned = self.render(with_reasoning(call, REASONING), result)
        reasoning, layout = self._reasoning(reasoned)
        if reasoning is None or TEXT not in reasoned:
            known = (tags for tags in REASONING_TAGS if tags.close in source)
            reasoning = reasoning or next(known, None)
            layout = self._plain_layout(last, reasoning)
        if reasoning:
            reasoning = _with_gaps(reasoning, [reasoned, *self._prompts, last], source)
        marks = _ends(Marks(reasoning, layout), last, earlier, control)
        if marks.layout == Layout():
            asked = next((tags for words, tags in ANSWER_TAGS.items() if words in source), Layout())
            return replace(marks, layout=asked)
        return marks

    def _after_question(self, turns: Sequence[Turn], generation: bool, switch: Turn) -> str:
        messages = [{"role": "user", "content": QUESTION}, *turns]
        for tools in (self._tools, ()):
            if text := self._renderer.attempt(messages, tools, generation=generation, **switch):
                return text.rpartition(QUESTION)[2]
        return ""

    def _reasoning(self, rendered: str) -> tuple[Reasoning | None, Layout]:
        before = rendered.partition(REASONING)[0]
        after = rendered.partition(REASONING)[2].partition(TEXT)[0].lstrip()
        if not (tag := TAG.match(after)) or not (marker := MARKER.match(after)):
            return None, Layout()
        opening = self._reasoning_open(before, tag[0])
        is_pair = marker[0] != tag[0] and opening.endswith(marker[0].removeprefix(tag[0]))
        close = marker[0] if is_pair else tag[0]
        rest = after.removeprefix(close)
        head = before.removesuffix(opening).rstrip()
        ends = (rest[:end] for end in range(len(rest), 0, -1))
        restart = next((each for each in ends if TAG.match(each) and head.endswith(each)), "")
        text_open = rest.removeprefix(restart)
        layout = Layout(restart=restart, text_opens=(text_open,) if text_open.strip() else ())
        return Reasoning(opening, close), layout

    def _reasoning_open(self, before: str, close: str) -> str:
        rests = [past(before, prompt) for prompt in self._prompts]
        if written := [rest for rest in rests if rest and rest.strip()]:
            return max(written, key=len).lstrip("\n")
        extra = (past(self._prompts[0], before) or "").lstrip()
        if extra and close not in extra:
            return extra
        # The prompt opens the reasoning: at its last tag, or where it differs with reasoning off.
        shared = min(len(common_prefix(before, prompt)) for prompt in self._prompts)
        starts = [tag.start() for tag in TAG.finditer(before) if tag.start() <= shared]
        return before[max(starts, default=0) :]

    def _plain_layout(self, rendered: str, tags: Reasoning | None) -> Layout:
        before, found, _ = rendered.partition(TEXT)
        opening = past(before, self._prompts[0]) if found and self._prompts[0] else None
        opening = past_any(opening or "", [tags.open, tags.close] if tags else [])
        return Layout(text_opens=(opening,) if opening.strip() else ())


def _with_gaps(tags: Reasoning, renderings: Sequence[str], source: str) -> Reasoning:
    """From a reasoned answer, or else from the empty reasoning that turns it off."""
    opening, close = re.escape(tags.open.strip()), re.escape(tags.close)
    for text in (*renderings, source.replace("\\n", "\n")):
        if found := re.search(rf"(?:{REASONING}|{opening})(\s*){close}(\s*)", text):
            # Of an empty reasoning's two line breaks, the first belongs to the opening tag.
            return replace(tags, gaps=(found[1][-1:], found[2]))
    return tags


def first_marker(text: str, control: ControlTokens) -> str:
    """The marker that begins the text, after any white space."""
    text = text.lstrip()
    token, marker = control.first_in(text), MARKER.match(text)
    if marker:
        return marker[0]
    return token[0] if token and not token.start() else ""


def _ends(marks: Marks, last: str, earlier: str, control: ControlTokens) -> Marks:
    when_last = last.partition(TEXT)[2]
    up_to_next = between(earlier, TEXT, _NEXT) or ""
    ending = first_marker(up_to_next or when_last, control)
    if not ending and (word := re.match(r"\s*([^\w\s]\S*)", common_prefix(when_last, up_to_next))):
        ending = word[1]
    if marks.layout.answer_open and ending:
        rest = common_prefix(when_last, up_to_next, markers=True).partition(ending)[2]
        if following := first_marker(rest, control):
            marks, ending = marks.closing_text_with(ending), following
    if marks.reasoning and (marks.reasoning.close == ending or marks.layout.restart):
        marks = marks.closing_text_with(marks.reasoning.close)
    return replace(marks, ending=ending, next_turn=up_to_next.rstrip())
