"""Turns tokens into text, holding back half characters and what may start a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._include_stop = include_stop
        self._stops = [stop for stop in stops if stop]
        self._starts = {stop[0] for stop in self._stops}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        # The stop string that was found. Nothing after it is ever returned.
        self.stop: str | None = None

    def add(self, piece: bytes, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain."""
        text = self._held + self._decoder.decode(piece)
        for start, character in enumerate(text):
            if character in self._starts:
                return self._cut(text, start, may_stop)
        self._held = ""
        return text

    def add_unchecked(self, piece: bytes) -> str:
        """For text that no stop string applies to, before any that one does."""
        return self._decoder.decode(piece)

    def _cut(self, text: str, first: int, may_stop: bool) -> str:
        found = [
            (at, len(stop), stop)
            for stop in self._stops
            # One that lies whole in the held text came while it could not stop.
            if may_stop and (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            at, length, self.stop = min(found)
            self._held = ""
            return text[: at + length * self._include_stop]
        for start in range(first, len(text)):
            tail = text[start:]
            if tail[0] in self._starts and any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:start]
        self._held = ""
        return text

    def flush(self) -> str:
        """What was held back, now that nothing can complete it."""
        return "" if self.stop else self._held + self._decoder.decode(b"", final=True)
