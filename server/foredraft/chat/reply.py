"""A reply in parts while it streams, and then whole or grouped into content blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foredraft.chat.conversation import Message, ToolCall

# A malformed call names no tool that was offered, or is beyond repair.
CallOutcome = Literal["parsed", "repaired", "malformed"]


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
    # False if the call is beyond repair: its arguments then come in one piece, as written.
    is_json: bool = True


@dataclass(frozen=True)
class CallArguments:
    """A piece of the JSON text of the arguments."""

    index: int
    text: str


ReplyPart = ReasoningText | ContentText | CallStart | CallArguments


class VerbatimParser:
    """For a prompt that has no template, whose reply is all content."""

    outcomes: Sequence[CallOutcome] = ()

    def feed(self, text: str) -> list[ReplyPart]:
        return [ContentText(text)] if text else []

    def finish(self, *, is_cut: bool = False) -> list[ReplyPart]:
        return []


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


JsonEvent = dict[str, Any]


@dataclass(frozen=True)
class Block:
    """A run of reasoning, a run of content, or one call."""

    index: int
    first: ReplyPart
    pieces: list[str]

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """Groups parts into blocks, and has a dialect describe each as it opens, grows and closes."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []

    def write(self, parts: Iterable[ReplyPart]) -> Iterator[JsonEvent]:
        for part in parts:
            goes_on = self.blocks and type(self.blocks[-1].first) is type(part)
            if isinstance(part, CallStart) or not (goes_on or isinstance(part, CallArguments)):
                yield from self.close_last()
                self.blocks.append(Block(len(self.blocks), part, []))
                yield from self.opened(self.blocks[-1])
            if not isinstance(part, CallStart):
                self.blocks[-1].pieces.append(part.text)
                yield from self.grew(self.blocks[-1], part.text)

    def close_last(self) -> Iterator[JsonEvent]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])

    @abstractmethod
    def opened(self, block: Block) -> Iterator[JsonEvent]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Iterator[JsonEvent]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[JsonEvent]: ...
