"""A reply as a series of blocks, which is how the Responses and Messages dialects stream it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from foredraft.chat.reply import CallArguments, CallStart, ReplyPart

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
