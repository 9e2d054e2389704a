"""Times a step's phases."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

Phase = Literal["draft", "save", "verify", "feed", "commit"]


@dataclass(frozen=True, slots=True)
class StepTimes:
    """Seconds. `total` runs from the end of the last step, so nothing goes uncounted."""

    total: float
    decode: float
    # Drafting, planning and learning.
    draft: float = 0.0
    # Saving the recurrent states that a draft may have to go back to.
    save: float = 0.0
    verify: float = 0.0
    # Handing hidden states to trained heads.
    feed: float = 0.0
    commit: float = 0.0

    @property
    def other(self) -> float:
        """Scheduling, and whatever the device had to wait for between two steps."""
        phases = self.decode + self.draft + self.save + self.verify + self.feed + self.commit
        return max(0.0, self.total - phases)


class StepTimer:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = self._marked = time.perf_counter()

    def mark(self, phase: Phase | None = None) -> None:
        """Charges the time since the last mark to this phase, or to none."""
        now = time.perf_counter()
        if phase:
            self._seconds[phase] += now - self._marked
        self._marked = now

    def lap(self, decode_seconds: float) -> StepTimes:
        """Ends a step."""
        now = time.perf_counter()
        times = StepTimes(now - self._since, decode_seconds, **self._seconds)
        self._seconds.clear()
        self._since = self._marked = now
        return times
