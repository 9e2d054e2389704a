"""What the models have done: a summary of each request, and totals that outlive a reload."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

from foredraft.contracts.events import CacheTier, Finished
from foredraft.contracts.model import ChoiceProgress
from foredraft.contracts.speculation_stats import DraftStats, SpeculationStats

Outcome = Literal["stop", "length", "cancelled", "error"]

_RECENT_REQUESTS = 200


@dataclass(frozen=True)
class Caller:
    """Who asks: an API key's name, and whether it may manage models and see other keys."""

    name: str
    is_admin: bool

    def sees(self, key: str) -> bool:
        return self.is_admin or key == self.name


# Every client of a server that has no keys, and the server itself.
OPERATOR = Caller("", is_admin=True)


@dataclass(frozen=True)
class RequestSummary:
    """One ended request, over all of its choices. It holds no text."""

    id: str
    model: str
    outcome: Outcome
    # Seconds since the epoch.
    ended_at: float
    choices: int = 1
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    # The queue's time includes any wait for the model to load.
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    # The name of the API key that sent it.
    key: str = ""

    @property
    def first_token_seconds(self) -> float:
        return self.queue_seconds + self.prefill_seconds

    @property
    def decoded_tokens(self) -> int:
        """The tokens that `decode_seconds` paid for: each choice's first comes with the prefill."""
        return max(0, self.completion_tokens - self.choices)

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def prompt_tokens_per_second(self) -> float:
        computed = self.prompt_tokens - self.cached_tokens
        return computed / self.prefill_seconds if self.prefill_seconds else 0.0

    @staticmethod
    def combined(parts: Sequence["RequestSummary"]) -> "RequestSummary":
        """Several prompts that ran side by side, as one request."""
        if len(parts) == 1:
            return parts[0]
        return RequestSummary(
            id=parts[0].id,
            model=parts[0].model,
            outcome=gravest([part.outcome for part in parts]),
            ended_at=max(part.ended_at for part in parts),
            choices=sum(part.choices for part in parts),
            prompt_tokens=sum(part.prompt_tokens for part in parts),
            cached_tokens=sum(part.cached_tokens for part in parts),
            completion_tokens=sum(part.completion_tokens for part in parts),
            queue_seconds=min(part.queue_seconds for part in parts),
            prefill_seconds=max(part.prefill_seconds for part in parts),
            decode_seconds=max(part.decode_seconds for part in parts),
            speculation=SpeculationStats.combined(part.speculation for part in parts),
            accepted_prediction_tokens=sum(part.accepted_prediction_tokens for part in parts),
            rejected_prediction_tokens=sum(part.rejected_prediction_tokens for part in parts),
        )


def gravest(outcomes: Sequence[Outcome]) -> Outcome:
    return max(outcomes, key=("stop", "length", "cancelled", "error").index)


@dataclass
class ModelTotals:
    """Since the server started. Tokens, drafts and time are added while requests run."""

    requests: Counter[Outcome] = field(default_factory=Counter)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    decoded_tokens: int = 0
    decode_seconds: float = 0.0
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    restarts: int = 0
    steps: int = 0
    outside_seconds: float = 0.0
    cached_tokens_by_tier: Counter[CacheTier] = field(default_factory=Counter)
    # HTTP requests for this model that ended in an error, by the error's code.
    failures: Counter[str] = field(default_factory=Counter)
    load_failures: int = 0
    # By outcome.
    tool_calls: Counter[str] = field(default_factory=Counter)


class Activity:
    def __init__(self) -> None:
        self.totals: dict[str, ModelTotals] = {}
        # Each key's share of those, by the key's name and then by model.
        self.key_totals: dict[str, dict[str, ModelTotals]] = defaultdict(dict)
        # By route and status.
        self.http_requests: Counter[tuple[str, int]] = Counter()
        # Oldest first.
        self.recent: deque[RequestSummary] = deque(maxlen=_RECENT_REQUESTS)
        # Each is given a summary, and the seconds between that request's streamed deltas.
        self.observers: list[Callable[[RequestSummary, Sequence[float]], None]] = []

    def totals_of(self, model: str) -> ModelTotals:
        if model not in self.totals:
            self.totals[model] = ModelTotals()
        return self.totals[model]

    def accounts(self, model: str, key: str) -> list[ModelTotals]:
        """The totals that a request adds to."""
        own = [self.key_totals[key].setdefault(model, ModelTotals())] if key else []
        return [self.totals_of(model), *own]

    def totals_seen_by(self, caller: Caller, model: str) -> ModelTotals:
        totals = self.totals if caller.is_admin else self.key_totals[caller.name]
        return totals.get(model, ModelTotals())

    def recent_seen_by(self, caller: Caller) -> list[RequestSummary]:
        return [summary for summary in self.recent if caller.sees(summary.key)]

    def record(self, summary: RequestSummary, gaps: Sequence[float] = ()) -> None:
        for totals in self.accounts(summary.model, summary.key):
            totals.requests[summary.outcome] += 1
        self.recent.append(summary)
        for observer in self.observers:
            observer(summary, gaps)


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
