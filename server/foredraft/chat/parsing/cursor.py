"""Reads text that is still arriving.

A reader is a generator that yields when it needs more text. It never learns where one piece ended
and the next began, so it reads the same whatever the split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from foredraft.chat.formats.markup import SLOT, SLOTS

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_IN_SLOT = re.compile(r"[\w-]*")


class MalformedError(Exception):
    """The text is not what the format calls for."""


@lru_cache(maxsize=1024)
def words(markup: str) -> list[str]:
    """The pieces of markup that white space may come between."""
    return re.sub(r'[>\]{,]|":', r"\g<0> ", markup).split()


@lru_cache(maxsize=1024)
def _finder(stops: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(stops, key=len, reverse=True))) or "(?!)")


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self.ended = False

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def take(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        self._taken.append(text)
        return text

    def taken(self) -> str:
        """All that was consumed since the last call."""
        text, self._taken = "".join(self._taken), []
        return text

    def put_back(self, text: str) -> None:
        self._text = text + self._text[self._at :]
        self._at = 0

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character ahead, or "" past the end."""
        while self._at + offset >= len(self._text) and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def sees(self, markup: str) -> Reading[bool]:
        return (yield from self._measure(markup)) is not None

    def accept(self, markup: str) -> Reading[bool]:
        """Consumes the markup if it comes next, with any white space before and inside it."""
        length = yield from self._measure(markup)
        self.take(length or 0)
        return length is not None

    def expect(self, markup: str) -> Reading[None]:
        if not (yield from self.accept(markup)):
            raise MalformedError

    def read_slots(self, markup: str) -> Reading[dict[str, str]]:
        """Like `expect`, with a word in each of the markup's slots."""
        found = {}
        for piece in filter(None, SLOT.split(markup)):
            if piece in SLOTS:
                yield from self.skip_space()
                found[piece] = yield from self.span(_IN_SLOT)
            else:
                yield from self.expect(piece)
        return found

    def skip_space(self) -> Reading[None]:
        yield from self.span(_SPACE)

    def span(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Consumes a run of a class of characters, given as `[...]*`."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self.take(len(match[0]) if match else 0))
            if sink:
                sink(pieces[-1])
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def until(self, stops: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Hands over the text before the earliest stop, which it returns and does not consume."""
        finder = _finder(tuple(stops))
        while True:
            match = finder.search(self._text, self._at)
            safe = len(self._text) if self.ended else self._first_unfinished(stops)
            if match and match.start() < safe:
                sink(self.take(match.start() - self._at))
                return match[0]
            sink(self.take(safe - self._at))
            if self.ended:
                return None
            yield

    def _first_unfinished(self, stops: Sequence[str]) -> int:
        """Where a stop may be beginning that more text would complete."""
        end = len(self._text)
        for start in range(max(self._at, end - max(map(len, stops), default=0)), end):
            tail = self._text[start:]
            if any(stop.startswith(tail) and stop != tail for stop in stops):
                return start
        return end

    def _measure(self, markup: str) -> Reading[int | None]:
        offset = 0
        for word in words(markup):
            while (yield from self.peek(offset)).isspace():
                offset += 1
            for character in word:
                if (yield from self.peek(offset)) != character:
                    return None
                offset += 1
        return offset
