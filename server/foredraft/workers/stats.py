"""What the models have done: a summary of each request, and totals that outlive a reload."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from foredraft.contracts.events import RequestStats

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
class RequestSummary(RequestStats):
    """One ended request, over all of its choices. It holds no text."""

    id: str
    model: str
    outcome: Outcome
    # Seconds since the epoch.
    ended_at: float
    # The name of the API key that sent it.
    key: str = ""


def gravest(outcomes: Sequence[Outcome]) -> Outcome:
    return max(outcomes, key=("stop", "length", "cancelled", "error").index)


@dataclass
class ModelTotals:
    """Since the server started."""

    requests: Counter[Outcome] = field(default_factory=Counter)
    ended: RequestStats = field(default_factory=RequestStats)
    # By the request's id.
    running: dict[str, RequestStats] = field(default_factory=dict)
    last_ended_at: float = 0.0
    restarts: int = 0
    steps: int = 0
    outside_seconds: float = 0.0
    # HTTP requests for this model that ended in an error, by the error's code.
    failures: Counter[str] = field(default_factory=Counter)
    load_failures: int = 0
    loads: int = 0
    last_load_seconds: float = 0.0
    evictions: int = 0
    # By outcome.
    tool_calls: Counter[str] = field(default_factory=Counter)
    idle_prefill_tokens: Counter[str] = field(default_factory=Counter)
    # By the reason of the cache miss.
    recomputed_tokens: Counter[str] = field(default_factory=Counter)

    @property
    def stats(self) -> RequestStats:
        """With what running requests have done so far."""
        return RequestStats.total([self.ended, *self.running.values()])


class Activity:
    def __init__(self) -> None:
        self.totals: dict[str, ModelTotals] = {}
        # Each key's share of those, by the key's name and then by model.
        self.key_totals: dict[str, dict[str, ModelTotals]] = defaultdict(dict)
        # Oldest first.
        self.recent: deque[RequestSummary] = deque(maxlen=_RECENT_REQUESTS)

    def totals_of(self, model: str) -> ModelTotals:
        if model not in self.totals:
            self.totals[model] = ModelTotals()
        return self.totals[model]

    def _accounts(self, model: str, key: str) -> list[ModelTotals]:
        """The totals that a request adds to."""
        own = [self.key_totals[key].setdefault(model, ModelTotals())] if key else []
        return [self.totals_of(model), *own]

    def totals_seen_by(self, caller: Caller, model: str) -> ModelTotals:
        totals = self.totals if caller.is_admin else self.key_totals[caller.name]
        return totals.get(model, ModelTotals())

    def recent_seen_by(self, caller: Caller) -> list[RequestSummary]:
        return [summary for summary in self.recent if caller.sees(summary.key)]

    def record_progress(self, model: str, key: str, request_id: str, stats: RequestStats) -> None:
        for totals in self._accounts(model, key):
            totals.running[request_id] = stats

    def record(self, summary: RequestSummary) -> None:
        for totals in self._accounts(summary.model, summary.key):
            totals.requests[summary.outcome] += 1
            totals.running.pop(summary.id, None)
            totals.ended = RequestStats.total([totals.ended, summary])
            totals.last_ended_at = summary.ended_at
            if miss := summary.cache_miss:
                totals.recomputed_tokens[miss.reason] += miss.tokens
        self.recent.append(summary)
