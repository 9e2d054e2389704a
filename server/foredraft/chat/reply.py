"""A reply as a parser reports it: in parts while it streams, and then whole."""

from collections.abc import Iterable
from dataclasses import dataclass

from foredraft.chat.conversation import Message, ToolCall


@dataclass(frozen=True)
class ReasoningText:
    text: str


@dataclass(frozen=True)
class ContentText:
    text: str


@dataclass(frozen=True)
class CallStart:
    """Indexes count 0, 1, ... A call's arguments come before any other part."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the JSON text of the arguments."""

    index: int
    text: str


ReplyPart = ReasoningText | ContentText | CallStart | CallArguments


def assemble(parts: Iterable[ReplyPart]) -> Message:
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[tuple[CallStart, list[str]]] = []
    for part in parts:
        match part:
            case ReasoningText(text):
                reasoning.append(text)
            case ContentText(text):
                content.append(text)
            case CallStart():
                calls.append((part, []))
            case CallArguments(index, text):
                calls[index][1].append(text)
    return Message(
        "assistant",
        content="".join(content),
        reasoning="".join(reasoning),
        tool_calls=tuple(ToolCall(call.id, call.name, "".join(text)) for call, text in calls),
    )
