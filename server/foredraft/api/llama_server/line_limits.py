"""`n_indent` and `t_max_predict_ms`, with which editors keep a suggestion short."""

import time
from collections.abc import Callable


class LineLimits:
    """Follows one choice's text, and ends it after a line break. No limit applies to line one."""

    def __init__(
        self, indent: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.reached = False
        self._indent = indent
        self._seconds = seconds
        self._clock = clock
        self._began: float | None = None
        # The line's white space, held back while nothing else is known of it. None in mid-line.
        self._margin: str | None = None

    def feed(self, text: str) -> str:
        """The part that may be sent now."""
        if self._indent <= 0 and self._seconds <= 0:
            return text
        now = self._clock()
        self._began = now if self._began is None else self._began
        late = 0 < self._seconds < now - self._began
        passed = ""
        for character in text:
            if self.reached:
                break
            if self._margin is not None and character in " \t":
                self._margin += character
                continue
            blank = character in "\r\n"
            if self._margin is not None and not blank and len(self._margin) < self._indent:
                self._margin, self.reached = None, True
                break
            passed += (self._margin or "") + character
            self._margin = "" if character == "\n" else None
            self.reached = late and character == "\n"
        return passed

    def finish(self) -> str:
        margin, self._margin = self._margin, None
        return margin or ""
