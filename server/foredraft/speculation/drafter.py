"""What a drafter is, and what it is shown of a sequence."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.cost_model import RunningMean
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT, Logits
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.speculation.acceptance import AcceptanceModel, TokenFeatures
from foredraft.speculation.draft import Draft
from foredraft.speculation.parameters import POLICY
from foredraft.speculation.stats import SpeculationCounters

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
    acceptance: AcceptanceModel
    counters: SpeculationCounters = field(default_factory=SpeculationCounters)
    row_readers: list[RowReader] = field(default_factory=list)
    heuristic_length: int = _HEURISTIC_START
    # The draft gate's record of this sequence, by arm.
    rewards: dict[Hashable, RunningMean] = field(default_factory=dict)
    failures: "Failures" = field(default_factory=lambda: Failures())

    @property
    def needs_logits(self) -> bool:
        return bool(self.row_readers) or any(drafter.needs_logits for drafter in self.drafters)

    def stats(self) -> SpeculationStats:
        return self.counters.stats()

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


@dataclass(slots=True, eq=False)
class DraftRequest:
    """One sequence's call for a draft, in one step."""

    sequence: SequenceView
    # The settings of the drafter whose turn it is.
    config: SpeculativeConfig
    # The most draft tokens that may be verified, and so the greatest depth worth drafting.
    limit: int
    # Whether alternatives can be verified, and so are worth proposing.
    branching: bool
    # Its rows of the target's last pass, if it sampled from that one.
    last_rows: VerifiedRows | None = None
    # What the drafters so far have proposed, and the seconds that each of them took.
    draft: Draft = field(default_factory=Draft)
    seconds: dict[str, float] = field(default_factory=dict)
    # The time that an accepted token saves, and the probability at which it pays for its row.
    token_seconds: float = 1.0
    break_even: float = 0.0

    @property
    def measured(self) -> bool:
        return self.config.schedule == "measured"

    @property
    def pace(self) -> int:
        """The tokens that its last step gave it."""
        return len(self.last_rows.committed) if self.last_rows else 1

    @property
    def horizon(self) -> int:
        """The tokens that it is expected still to write."""
        return min(self.sequence.remaining, max(self.sequence.generated, POLICY.least_horizon))

    @property
    def least_probability(self) -> float:
        """A token that is less likely than this is not worth proposing."""
        return self.measured * max(POLICY.offer_share * self.break_even, POLICY.least_offered)

    def add(self, parent: int, token: int, features: TokenFeatures) -> int:
        """Proposes a token, and returns its node."""
        return self.draft.add(parent, token, features, self.sequence.draft_state.acceptance)

    def add_chain(self, parent: int, tokens: Sequence[int], features: TokenFeatures) -> int:
        return self.draft.add_chain(parent, tokens, features, self.sequence.draft_state.acceptance)

    def is_promising(self, node: int) -> bool:
        """Whether tokens below this node could still be worth proposing."""
        return self.draft.reached(node) > self.least_probability

    def potential(self, node: int) -> float:
        """The tokens that a perfect guess after this node would gain, net of its row."""
        draft, reached = self.draft, self.draft.reached(node)
        if reached <= self.break_even:
            return 0.0
        below = [draft.acceptance[child] for child in draft.children.get(node, {}).values()]
        claimed = sum([probability for probability in below if probability > self.break_even])
        return (reached - self.break_even) * max(0.0, 1 - claimed / reached)


class Gate(Protocol):
    def worth_extending(self, ends: Sequence[tuple[DraftRequest, int]]) -> list[bool]:
        """For each request and node, whether another round of drafting after it should pay."""


class Drafter(ABC):
    """If a hook raises, the sequences that it was called for go on without this drafter."""

    name: str
    # Whether it needs whole rows, where a device could return top candidates alone.
    needs_logits = False
    # Whether it weighs the other drafters' tokens, and so runs after them.
    runs_last = False
    # Why it does less than it should, for the model's `degraded` notes.
    warnings: Sequence[str] = ()

    def begin(self, sequence: SequenceView) -> None:  # noqa: B027
        """Called once, before the prompt is computed."""

    def backlog_seconds(self, request: DraftRequest) -> float | None:
        """What `catch_up` would take. None if it cannot draft for the request in this step."""
        return 0.0

    def catch_up(self, sequence: SequenceView) -> bool:
        """Reads the tokens that it has missed. Returns whether it can draft now."""
        return True

    def set_paying(self, paying: bool) -> None:  # noqa: B027
        """Is told at each step whether its drafts have lately been worth their time."""

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        """Adds tokens to each request's draft. It asks the gate before each further round."""

    def observe(self, sequence: SequenceView, rows: VerifiedRows) -> None:  # noqa: B027
        """After every pass that samples for the sequence. The rows are valid until the next."""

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
