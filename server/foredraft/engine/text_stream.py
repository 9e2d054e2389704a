"""Turns tokens into text, holding back half characters and what may start a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._starts = {stop[0] for stop in self._stops}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        # The stop string that was found. Nothing from its start on is ever returned.
        self.stop: str | None = None

    def add(self, piece: bytes) -> str:
        """Returns the text that is now certain."""
        text = self._held + self._decoder.decode(piece)
        for start, character in enumerate(text):
            if character in self._starts:
                return self._cut(text, start)
        self._held = ""
        return text

    def add_unchecked(self, piece: bytes) -> str:
        """For text that no stop string applies to, before any that one does."""
        return self._decoder.decode(piece)

    def _cut(self, text: str, first: int) -> str:
        found = [(at, len(stop), stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            at, _, self.stop = min(found)
            self._held = ""
            return text[:at]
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
