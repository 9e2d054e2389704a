"""Adds a request's tokens, drafts and time to its model's totals while it runs."""

from collections import Counter
from itertools import zip_longest

from foredraft.contracts.events import Finished
from foredraft.contracts.model import ChoiceProgress
from foredraft.contracts.speculation_stats import DraftStats, SpeculationStats
from foredraft.workers.activity import ModelTotals


class RequestCounter:
    """It is told counts so far, and adds only what is new in them. Totals never go down."""

    def __init__(self, totals: ModelTotals) -> None:
        self._totals = totals
        self._counted: dict[tuple[str, int], float] = {}
        self._written: Counter[int] = Counter()
        self._speculation: dict[int, SpeculationStats] = {}

    def add_tokens(self, choice: int, count: int) -> None:
        self._written[choice] += count
        self._totals.completion_tokens += count

    def update(self, so_far: ChoiceProgress | Finished) -> None:
        totals, choice = self._totals, so_far.choice
        if isinstance(so_far, Finished):
            # Only now, since progress may be ahead of deltas that are still on their way.
            self.add_tokens(choice, max(0, so_far.completion_tokens - self._written[choice]))
        # A choice's first token comes with the prefill.
        totals.decoded_tokens += int(self._new("decoded", so_far.completion_tokens - 1, choice))
        if choice == 0:
            # The other choices share its prompt, and are decoded in the same steps.
            totals.prompt_tokens += int(self._new("prompt", so_far.prompt_tokens))
            cached = int(self._new("cached", so_far.cached_tokens))
            totals.cached_tokens += cached
            totals.cached_tokens_by_tier[so_far.cache_tier] += cached
            if isinstance(so_far, ChoiceProgress):
                self.update_decode_seconds(so_far.speculation.decode_seconds)
        before = self._speculation.get(choice, SpeculationStats())
        gained = _gained(so_far.speculation, before)
        self._speculation[choice] = SpeculationStats.combined((before, gained))
        totals.speculation = SpeculationStats.combined((totals.speculation, gained))

    def update_decode_seconds(self, seconds: float) -> None:
        self._totals.decode_seconds += self._new("seconds", seconds)

    def _new(self, name: str, value: float, choice: int = 0) -> float:
        before = self._counted.get((name, choice), 0)
        self._counted[name, choice] = max(before, value)
        return max(0, value - before)


def _gained(now: SpeculationStats, before: SpeculationStats) -> SpeculationStats:
    return SpeculationStats(
        {
            name: _drafts_gained(stats, before.by_drafter.get(name, DraftStats()))
            for name, stats in now.by_drafter.items()
        },
        max(0.0, now.decode_seconds - before.decode_seconds),
        max(0.0, now.plain_seconds - before.plain_seconds),
    )


def _drafts_gained(now: DraftStats, before: DraftStats) -> DraftStats:
    positions = zip_longest(now.accepted_per_position, before.accepted_per_position, fillvalue=0)
    return DraftStats(
        max(0, now.drafts - before.drafts),
        max(0, now.draft_tokens - before.draft_tokens),
        tuple(max(0, later - earlier) for later, earlier in positions),
        max(0.0, now.draft_seconds - before.draft_seconds),
        max(0.0, now.verify_seconds - before.verify_seconds),
        max(0.0, now.rollback_seconds - before.rollback_seconds),
    )
