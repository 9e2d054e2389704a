"""Where each of a request's fields lies among its prompt's tokens.

A template may put them anywhere and escape their text, so each is found by a few of its words.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from foredraft.chat.conversation import Conversation, Message, Tool

# Text that neither JSON nor XML escapes.
_PLAIN = re.compile(rb"\w[\w ,.:()-]{0,46}\w|\w|[\x80-\xff]{1,48}")
_LOOKED_AT = 200


class _Span(NamedTuple):
    """In the prompt's bytes."""

    start: int
    end: int
    name: str


def field_starts(
    conversation: Conversation, pieces: Sequence[bytes], boundaries: Sequence[int]
) -> tuple[tuple[int, str], ...]:
    """Each field's first token and its name, given the text of each of the prompt's tokens.

    The template's own text after a message's end counts with the field that follows.
    """
    offsets = list(accumulate(map(len, pieces)))
    starts, end = list[tuple[int, str]](), 0
    for span in sorted(
        _spans(conversation, b"".join(pieces), [offsets[n - 1] for n in boundaries])
    ):
        first, following = bisect_right(offsets, span.start), bisect_left(boundaries, end)
        if following < len(boundaries) and boundaries[following] <= first:
            first = boundaries[following]
        elif span.name == "tools":
            first = min(first, end + 1)
        starts.append((max(first, starts[-1][0]) if starts else 0, span.name))
        end = bisect_left(offsets, span.end) + 1
    return tuple(starts)


def _spans(conversation: Conversation, text: bytes, ends: Sequence[int]) -> list[_Span]:
    messages = [(m, m.param or f"messages[{n}]") for n, m in enumerate(conversation.messages)]
    leading = list(takewhile(lambda each: each[0].role in ("system", "developer"), messages))
    spans = list(_messages(leading, text, 0))
    at = spans[-1].end if spans else 0
    text = _without(spans, text)
    if tools := _tools(conversation.tools, text, [*ends, *(span.start for span in spans)]):
        spans.append(tools)
        text = _without([tools], text)
    return [*spans, *_messages(messages[len(leading) :], text, at)]


def _messages(messages: Sequence[tuple[Message, str]], text: bytes, at: int) -> Iterator[_Span]:
    for message, name in messages:
        content = message.content.strip().encode(errors="replace")
        if message.role == "assistant":
            # A template may cut the reasoning from its start.
            calls = message.tool_calls
            content = _words(calls[0].name.encode(errors="replace") if calls else content[-48:])
        words = _words(content)
        if words and (found := text.find(words, at)) >= 0:
            start = found - content.index(words)
            yield _Span(max(start, at), at := start + len(content), name)


def _tools(tools: Sequence[Tool], text: bytes, ends: Sequence[int]) -> _Span | None:
    """From the first tool to the first of `ends` after the last."""
    places = [0]
    for tool in (*tools[:1], *tools[-1:]):
        said = filter(None, (tool.description, tool.name))
        found = (text.find(_words(each.encode(errors="replace")), places[-1]) for each in said)
        places += [at for at in found if at >= 0][:1]
    if len(places) == 1:
        return None
    last = places[-1]
    return _Span(places[1], min((end for end in ends if end > last), default=last), "tools")


def _words(text: bytes) -> bytes:
    return max(_PLAIN.findall(text[:_LOOKED_AT]), key=len, default=text[:_LOOKED_AT])


def _without(spans: Sequence[_Span], text: bytes) -> bytes:
    blanked = bytearray(text)
    for start, end, _ in spans:
        blanked[start:end] = bytes(len(blanked[start:end]))
    return bytes(blanked)
