"""Reads text that is still arriving.

A reader is a generator that yields when it needs more text. It never learns where one piece ended
and the next began, so it reads the same whatever the split.
"""

import re
from collections.abc import Callable, Generator, Iterable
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
def _finders(stops: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a whole stop, and for the beginning of one at the end of the text."""
    beginnings = {stop[:end] for stop in stops for end in range(1, len(stop))}
    whole, begun = (
        "|".join(map(re.escape, sorted(filter(None, each), key=len, reverse=True))) or "(?!)"
        for each in (stops, beginnings)
    )
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")


def _first_unfinished(text: str, start: int, stops: tuple[str, ...]) -> int:
    """Where a stop may be beginning that more text would complete."""
    longest = max(map(len, stops), default=0)
    begun = _finders(stops)[1].search(text, max(start, len(text) - longest))
    return begun.start() if begun else len(text)


class Cursor:
    def __init__(self) -> None:
        # A reader may set it back, to read the same text in another way.
        self.position = 0
        # Whether no more text will come, and whether that is before the model had finished.
        self.ended = self.is_cut = False
        self.limit = ""
        self._written = self._text = ""
        self._finished = False
        self._limited_from = 0

    def add(self, text: str) -> None:
        self._written += text
        self._show()

    def finish(self, *, is_cut: bool = False) -> None:
        self._finished, self.is_cut = True, is_cut
        self._show()

    def stop_at(self, limit: str) -> None:
        """Readers see the text end where `limit` next occurs. An empty one lifts that."""
        self.limit, self._limited_from = limit, self.position
        self._show()

    def take(self, length: int) -> str:
        text = self._text[self.position : self.position + length]
        self.position += len(text)
        return text

    def since(self, position: int) -> str:
        return self._text[position : self.position]

    def rest(self) -> Reading[str]:
        """Waits for all the text, and consumes none."""
        while not self.ended:
            yield
        return self._text[self.position :]

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character ahead, or "" past the end."""
        while self.position + offset >= len(self._text) and not self.ended:
            yield
        return self._text[self.position + offset : self.position + offset + 1]

    def peek_past_space(self) -> Reading[str]:
        offset = 0
        while (character := (yield from self.peek(offset))).isspace():
            offset += 1
        return character

    def ends_turn(self) -> Reading[bool]:
        """Whether the model ended its turn here."""
        return not (yield from self.peek_past_space()) and not self.is_cut

    def sees(self, markup: str) -> Reading[bool]:
        return (yield from self._measure(markup)) is not None

    def sees_any(self, markups: Iterable[str]) -> Reading[str]:
        """The first that comes next, or "". Blank ones never do."""
        for markup in markups:
            if markup.strip() and (yield from self.sees(markup)):
                return markup
        return ""

    def accept(self, markup: str) -> Reading[bool]:
        """Consumes the markup if it comes next, with any white space before and inside it."""
        length = yield from self._measure(markup)
        self.take(length or 0)
        return length is not None

    def expect(self, markup: str) -> Reading[None]:
        if not (yield from self.accept(markup)):
            raise MalformedError

    def accept_slots(self, markup: str) -> Reading[dict[str, str] | None]:
        """Like `accept`, with a word in each of the markup's slots."""
        start, found = self.position, {}
        for piece in filter(None, SLOT.split(markup)):
            if piece in SLOTS:
                yield from self.skip_space()
                found[piece] = yield from self.span(_IN_SLOT)
            elif not (yield from self.accept(piece)):
                self.position = start
                return None
        return found

    def skip_space(self) -> Reading[str]:
        return (yield from self.span(_SPACE))

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Consumes a run of a class of characters, given as `[...]*`."""
        start = self.position
        while True:
            match = characters.match(self._text, self.position)
            self.position = match.end() if match else self.position
            if self.position < len(self._text) or self.ended:
                return self.since(start)
            yield

    def until(self, stops: Iterable[str], sink: Sink | None = None) -> Reading[str | None]:
        """Hands over the text before the earliest stop, which it returns and does not consume."""
        stops = tuple(stops)
        finder = _finders(stops)[0]
        while True:
            text, at = self._text, self.position
            match = finder.search(text, at)
            safe = len(text) if self.ended else _first_unfinished(text, at, stops)
            found = match if match and match.start() < safe else None
            passed = self.take((found.start() if found else safe) - at)
            if sink:
                sink(passed)
            if found or self.ended:
                return found[0] if found else None
            yield

    def _show(self) -> None:
        self._text, self.ended = self._written, self._finished
        if not self.limit:
            return
        if (end := self._written.find(self.limit, self._limited_from)) >= 0:
            self._text, self.ended = self._written[:end], True
        elif not self._finished:
            end = _first_unfinished(self._written, self._limited_from, (self.limit,))
            self._text = self._written[:end]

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
