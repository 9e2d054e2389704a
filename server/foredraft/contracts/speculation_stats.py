"""What speculation gained and what it cost."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest


@dataclass(frozen=True)
class DraftStats:
    """One drafter's record, counted on tokens really emitted."""

    drafts: int = 0
    draft_tokens: int = 0
    accepted_per_position: tuple[int, ...] = ()
    # The overhead by phase: drafting, verifying rejected tokens, and rolling back.
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    rollback_seconds: float = 0.0

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_per_position)

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else None

    @property
    def acceptance_length(self) -> float | None:
        return 1 + self.accepted_tokens / self.drafts if self.drafts else None

    @property
    def overhead_seconds(self) -> float:
        return self.draft_seconds + self.verify_seconds + self.rollback_seconds

    def __add__(self, other: "DraftStats") -> "DraftStats":
        pairs = zip_longest(self.accepted_per_position, other.accepted_per_position, fillvalue=0)
        return DraftStats(
            self.drafts + other.drafts,
            self.draft_tokens + other.draft_tokens,
            tuple(ours + theirs for ours, theirs in pairs),
            self.draft_seconds + other.draft_seconds,
            self.verify_seconds + other.verify_seconds,
            self.rollback_seconds + other.rollback_seconds,
        )


@dataclass(frozen=True)
class SpeculationStats:
    by_drafter: Mapping[str, DraftStats] = field(default_factory=dict)
    # The time that the decode steps took, and an estimate of the same tokens decoded one by one.
    decode_seconds: float = 0.0
    plain_seconds: float = 0.0
    # Set where the request's `draft_max` was more than the loaded model can verify in a step.
    draft_max_capped_at: int | None = None

    @property
    def total(self) -> DraftStats:
        return sum(self.by_drafter.values(), DraftStats())

    @property
    def overhead_ratio(self) -> float:
        if not self.decode_seconds:
            return 0.0
        return min(1.0, self.total.overhead_seconds / self.decode_seconds)

    @property
    def estimated_speedup(self) -> float:
        return self.plain_seconds / self.decode_seconds if self.decode_seconds else 1.0

    @staticmethod
    def combined(parts: Iterable["SpeculationStats"]) -> "SpeculationStats":
        by_drafter: dict[str, DraftStats] = {}
        decode_seconds = plain_seconds = 0.0
        cap = None
        for part in parts:
            cap = part.draft_max_capped_at if cap is None else cap
            for name, stats in part.by_drafter.items():
                by_drafter[name] = by_drafter.get(name, DraftStats()) + stats
            decode_seconds += part.decode_seconds
            plain_seconds += part.plain_seconds
        return SpeculationStats(by_drafter, decode_seconds, plain_seconds, cap)
