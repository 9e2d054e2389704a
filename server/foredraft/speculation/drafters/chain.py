"""A draft that a model writes token by token."""

from dataclasses import dataclass, field

from foredraft.contracts.runner import ROOT, Logits
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import DraftRequest, Prices, SequenceView
from foredraft.speculation.drafters.confidence import add_by_confidence
from foredraft.speculation.drafters.payoff import Payoff


@dataclass
class Chain:
    request: DraftRequest
    source: str
    payoff: Payoff
    draft: Draft = field(init=False)
    # This drafter's tokens so far, and the node of the last one.
    ahead: list[int] = field(default_factory=list)
    node: int = ROOT

    def __post_init__(self) -> None:
        self.draft = self.request.draft.copy()

    @property
    def sequence(self) -> SequenceView:
        return self.request.sequence

    @property
    def full(self) -> bool:
        return len(self.ahead) >= self.request.limit

    def extend(self, row: Logits, confidence: float | None = None) -> bool:
        """Samples a token from the drafter's row and adds it, unless it is too unsure."""
        token, probability = self.sequence.sampler.sample_draft(row, self.ahead)
        confidence = probability if confidence is None else confidence
        if confidence < self.request.config.draft_p_min:
            return False
        self.node = add_by_confidence(
            self.request, self.draft, self.node, token, self.source, confidence
        )
        self.payoff.track(self.draft, self.node)
        self.ahead.append(token)
        return True

    def pays_to_go_on(self, prices: Prices, seconds: float) -> bool:
        return self.payoff.should_go_on(self.request, self.draft, self.node, prices, seconds)
