"""Counts occupied KV cells when slots share prefixes."""

from itertools import count


class CellLedger:
    """A slot is a list of runs of cells. Slots that share a run each hold a prefix of it."""

    def __init__(self, slots: int) -> None:
        # By slot: how many cells it holds of each run, in order.
        self._runs: list[dict[int, int]] = [{} for _ in range(slots)]
        # By slot: the run that it alone holds, and so may extend.
        self._private: list[int | None] = [None] * slots
        self._ids = count()
        # What all slots occupy, until a truncation makes that unknown.
        self._total: int | None = 0

    def append(self, slot: int, cells: int) -> None:
        runs, run = self._runs[slot], self._private[slot]
        if run is None or run not in runs:
            run = self._private[slot] = next(self._ids)
        runs[run] = runs.get(run, 0) + cells
        if self._total is not None:
            self._total += cells

    def truncate(self, slot: int, length: int) -> None:
        self._runs[slot] = self._prefix(slot, length)
        self._total = None

    def share(self, source: int, target: int, length: int) -> None:
        self._runs[target] = self._prefix(source, length)
        self._private[source] = self._private[target] = None

    def used(self, slots: list[int] | None = None) -> int:
        """The cells that these slots occupy between them; by default, all slots."""
        if slots is None:
            if self._total is None:
                self._total = self.used(list(range(len(self._runs))))
            return self._total
        longest: dict[int, int] = {}
        for runs in (self._runs[slot] for slot in slots):
            for run, cells in runs.items():
                if cells > longest.get(run, 0):
                    longest[run] = cells
        return sum(longest.values())

    def _prefix(self, slot: int, length: int) -> dict[int, int]:
        kept = {}
        for run, cells in self._runs[slot].items():
            if length <= 0:
                break
            kept[run] = min(cells, length)
            length -= cells
        return kept
