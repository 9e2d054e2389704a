"""One sequence as the drafters see it, and what a drafter is."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT, Logits
from foredraft.speculation.acceptance import AcceptanceRates
from foredraft.speculation.draft import Draft
from foredraft.speculation.rest import Rest

_HEURISTIC_START = 5

# Is shown the target's row for each token that is drawn. The row is valid only during the call.
RowReader = Callable[[Logits], None]


class Foresight(Protocol):
    """What the sampler can tell a drafter without changing its own state."""

    def guess(self, logits: Logits, ahead: Sequence[int]) -> tuple[int, float]: ...

    def forced(self) -> list[int]: ...

    def permitted(self, draft: Sequence[int]) -> int: ...


@dataclass(frozen=True)
class Prices:
    """What time is worth in this step, for a drafter whose own work takes time."""

    # What a token takes at the pace of the guesses made so far; an accepted guess saves this.
    token_seconds: float
    # What verifying one more guess takes.
    row_seconds: float


class Drafter(Protocol):
    @property
    def name(self) -> str: ...

    def begin(self, session: "Session") -> None:
        """Called once, before the first token."""

    def propose(self, sessions: Sequence["Session"], prices: Prices) -> None:
        """Adds to each session's `draft`, no deeper than its `limit`."""

    def end(self, session: "Session") -> None: ...


@dataclass(eq=False)
class Session:
    request: GenerationRequest
    config: SpeculativeConfig
    # The prompt and the committed output. The engine appends to it; drafters only read it.
    tokens: list[int]
    sampler: Foresight
    rates: AcceptanceRates
    drafters: Sequence[Drafter]
    row_readers: list[RowReader] = field(default_factory=list)

    # Set before each step: the target's slot, the tokens that the request may still emit, the
    # tokens that the target has yet to compute, and the most guesses that may be sent.
    slot: int = 0
    remaining: int = 0
    pending: int = 1
    limit: int = 0
    # Whether alternatives can be verified, and so are worth proposing.
    branches: bool = False
    draft: Draft = field(default_factory=Draft)
    heuristic_length: int = _HEURISTIC_START
    rest: Rest = field(default_factory=Rest)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def measured(self) -> bool:
        return self.config.schedule == "measured"

    @property
    def lanes(self) -> int:
        """The rows that one token takes: guidance verifies it in two sequences."""
        return 2 if self.request.guidance else 1

    def guess(self, parent: int, token: int, source: str, key: Hashable, prior: float) -> int:
        """Adds a guess of the class `key`, whose acceptance rate starts from `prior`."""
        return self.draft.add(parent, token, source, key, self.rates.chance(key, prior))

    def learn(self, committed: Sequence[int]) -> None:
        """Scores the guesses against what came, whether or not they were sent."""
        draft, node = self.draft, ROOT
        for token in committed:
            siblings = draft.children.get(node)
            if not siblings:
                return
            for guessed, child in siblings.items():
                for key in draft.keys[child]:
                    self.rates.record(key, guessed == token)
            if token not in siblings:
                return
            node = siblings[token]
