"""What a drafter is, and what it is shown of a sequence."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT, Logits
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.speculation.acceptance import AcceptanceRates
from foredraft.speculation.backoff import Backoff
from foredraft.speculation.draft import Draft
from foredraft.speculation.tally import Tally
from foredraft.speculation.trust import Trust

_log = logging.getLogger("foredraft.engine")

_HEURISTIC_START = 5

# Is shown the target's row for each token that is sampled. The row is valid only during the call.
RowReader = Callable[[Logits], None]


class DraftSampler(Protocol):
    """What the sampler can tell a drafter without changing its own state."""

    def sample_draft(self, logits: Logits, ahead: Sequence[int]) -> tuple[int, float]: ...

    @property
    def is_greedy(self) -> bool: ...

    def noise_of(self, tokens: NDArray[np.intp], ahead: int) -> NDArray[np.float64] | float: ...

    def forced(self) -> list[int]: ...

    def permitted(self, draft: Sequence[int]) -> int: ...


@dataclass(eq=False)
class DraftState:
    """What speculation remembers of one sequence from step to step."""

    # The widest of its drafters' bounds, which hold for a step's draft as a whole.
    config: SpeculativeConfig
    # In the order in which they run, each with its own settings.
    drafters: Mapping["Drafter", SpeculativeConfig]
    rates: AcceptanceRates
    tally: Tally = field(default_factory=Tally)
    row_readers: list[RowReader] = field(default_factory=list)
    heuristic_length: int = _HEURISTIC_START
    backoff: Backoff = field(default_factory=Backoff)
    trust: Trust = field(default_factory=Trust)
    failures: "Failures" = field(default_factory=lambda: Failures())

    @property
    def needs_logits(self) -> bool:
        return bool(self.row_readers) or any(drafter.needs_logits for drafter in self.drafters)

    def stats(self) -> SpeculationStats:
        return self.tally.stats()

    def begin(self, sequence: "SequenceView") -> None:
        for drafter in self.drafters:
            try:
                drafter.begin(sequence)
            except Exception as error:
                self.failures.note(drafter, error, [sequence])

    def end(self, sequence: "SequenceView") -> None:
        for drafter in self.drafters:
            try:
                drafter.end(sequence)
            except Exception as error:
                self.failures.note(drafter, error, ())


class SequenceView(Protocol):
    """The engine's sequence, for reading. It hashes by identity."""

    @property
    def request(self) -> GenerationRequest: ...

    @property
    def tokens(self) -> list[int]:
        """The prompt and the committed output."""

    @property
    def slot(self) -> int: ...

    @property
    def generated(self) -> int: ...

    @property
    def remaining(self) -> int:
        """The tokens that it may still emit."""

    @property
    def pending(self) -> int:
        """The tokens that the target has yet to compute: one, unless a state was restored."""

    @property
    def rows_per_token(self) -> int:
        """Guidance verifies each token in two branches."""

    @property
    def sampler(self) -> DraftSampler: ...

    @property
    def draft_state(self) -> DraftState: ...


@dataclass(frozen=True, slots=True)
class DraftRequest:
    """One sequence's call for a draft, in one step."""

    sequence: SequenceView
    config: SpeculativeConfig
    # The most draft tokens that may be verified, and so the greatest depth worth drafting.
    limit: int
    # Whether alternatives can be verified, and so are worth proposing.
    branching: bool
    # What the drafters so far have proposed.
    draft: Draft

    @property
    def measured(self) -> bool:
        return self.config.schedule == "measured"

    def chance(self, bucket: Hashable, prior: float) -> float:
        """The acceptance rate of a bucket of draft tokens, which starts from `prior`."""
        return self.sequence.draft_state.rates.chance(bucket, prior)


@dataclass(frozen=True)
class Prices:
    """What time is worth in this step, for a drafter whose own work takes time."""

    # What a token takes at the pace of the drafts made so far; an accepted one saves this.
    token_seconds: float
    # What verifying one more draft token takes.
    row_seconds: float


@dataclass(frozen=True, slots=True)
class VerifiedRows:
    """A sequence's rows of one pass: first the last committed token's, then one for each node."""

    values: Logits
    # The token ids, where the values are those of top candidates.
    candidates: NDArray[np.int32] | None
    draft: Draft
    accepted: Sequence[int]
    committed: Sequence[int]
    # Its share of the pass's time.
    seconds: float

    @property
    def last(self) -> int:
        """The node, or ROOT, from whose row the last token was sampled."""
        return [ROOT, *self.accepted][len(self.committed) - 1]


class Drafter(ABC):
    """If a hook raises, the sequences that it was called for go on without this drafter."""

    name: str
    # Whether `observe` needs whole rows, where a device could return top candidates alone.
    needs_logits = False
    # Why it does less than it should, for the model's `degraded` notes.
    warnings: Sequence[str] = ()

    def begin(self, sequence: SequenceView) -> None:  # noqa: B027
        """Called once, before the prompt is computed."""

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> Sequence[Draft]:
        """For each request: its `draft` as it is, or a copy with this drafter's tokens added."""

    def observe(  # noqa: B027
        self, sequence: SequenceView, rows: VerifiedRows, offered: Draft | None
    ) -> None:
        """After every pass that samples for the sequence. The rows are valid during the call."""

    def end(self, sequence: SequenceView) -> None:  # noqa: B027
        """Called once, also after another hook has failed."""

    def work_while_idle(self) -> bool:
        """Does a few milliseconds of work. False once there is none."""
        return False

    def close(self) -> None:  # noqa: B027
        """Called when the model unloads."""


class Failures:
    """The latest exception of each drafter."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}

    def note(self, drafter: Drafter, error: Exception, sequences: Iterable[SequenceView]) -> None:
        """Takes the drafter away from these sequences."""
        _log.error("The drafter %s failed.", drafter.name, exc_info=error)
        # The exception's text may quote a request, and every key can read this.
        self.warnings[drafter.name] = (
            f"The drafter {drafter.name} failed with {type(error).__name__}, and its requests went "
            "on without it. The log has the details."
        )
        for sequence in sequences:
            state = sequence.draft_state
            state.drafters = {d: own for d, own in state.drafters.items() if d is not drafter}
            with suppress(Exception):
                drafter.end(sequence)
