"""Counts what speculation gained and cost one sequence. No decision depends on it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from foredraft.contracts.speculation_stats import DraftStats, SpeculationStats
from foredraft.speculation.draft import Draft


@dataclass
class _DrafterCounters:
    drafts: int = 0
    draft_tokens: int = 0
    accepted_per_position: list[int] = field(default_factory=list)
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    rollback_seconds: float = 0.0


class SpeculationCounters:
    def __init__(self) -> None:
        self._by_drafter: dict[str, _DrafterCounters] = defaultdict(_DrafterCounters)
        self.draft_max_capped_at: int | None = None
        self._decode_seconds = 0.0
        self._plain_seconds = 0.0

    def count(self, sent: Draft, accepted: Sequence[int], emitted: int) -> None:
        if not sent:
            return
        self._by_drafter[sent.sources[accepted[0] if accepted else 0]].drafts += 1
        # When the sequence ends on an accepted token, those after it were never judged.
        judged = (
            sent.sources if emitted > len(accepted) else [sent.sources[node] for node in accepted]
        )
        for source in judged:
            self._by_drafter[source].draft_tokens += 1
        for position, node in enumerate(accepted):
            counts = self._by_drafter[sent.sources[node]].accepted_per_position
            counts += [0] * (position + 1 - len(counts))
            counts[position] += 1

    def charge(
        self,
        drafting: Mapping[str, float],
        sent: Draft,
        accepted: Sequence[int],
        verify_seconds: float,
        rollback_seconds: float,
    ) -> None:
        """Shares the waste among the drafters, by their rejected tokens."""
        for name, seconds in drafting.items():
            self._by_drafter[name].draft_seconds += seconds
        rejected = [source for node, source in enumerate(sent.sources) if node not in accepted]
        # Padding and saved states cost time even where no token was rejected.
        blamed = rejected or sent.sources or list(drafting)
        for name in set(blamed):
            share = blamed.count(name) / len(blamed)
            self._by_drafter[name].verify_seconds += verify_seconds * share
            self._by_drafter[name].rollback_seconds += rollback_seconds * share

    def add_time(self, decode_seconds: float, plain_seconds: float) -> None:
        self._decode_seconds += decode_seconds
        self._plain_seconds += plain_seconds

    def stats(self) -> SpeculationStats:
        by_drafter = {
            name: DraftStats(
                own.drafts,
                own.draft_tokens,
                tuple(own.accepted_per_position),
                own.draft_seconds,
                own.verify_seconds,
                own.rollback_seconds,
            )
            for name, own in self._by_drafter.items()
        }
        return SpeculationStats(
            by_drafter, self._decode_seconds, self._plain_seconds, self.draft_max_capped_at
        )
