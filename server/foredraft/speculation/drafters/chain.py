"""A draft that a model writes token by token."""

from dataclasses import dataclass, field

import numpy as np

from foredraft.contracts.runner import ROOT, Logits
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import DraftRequest, Prices, SequenceView
from foredraft.speculation.drafters.confidence import add_by_confidence
from foredraft.speculation.drafters.payoff import Payoff

# How often a second choice is right when the first is wrong, over its own share of what is left.
_RUNNER_UP_PRIOR = 0.7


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

    def offer_runner_up(self, row: Logits, prices: Prices) -> None:
        """A second branch beside the last token, where that leaves room for it to pay its row."""
        request, draft = self.request, self.draft
        if not (request.measured and request.branching):
            return
        parent = draft.parents[self.node]
        reached = draft.reached(parent)
        left = 1 - draft.acceptance[self.node] / reached if reached else 0.0
        gain = reached * left * _RUNNER_UP_PRIOR * prices.token_seconds
        if gain <= prices.row_seconds * self.sequence.rows_per_token:
            return
        others = row.copy()
        others[self.ahead[-1]] = -np.inf
        token, share = self.sequence.sampler.sample_draft(others, self.ahead[:-1])
        bucket = (self.source, "runner-up", int(left * 5), int(share**0.5 * 4))
        chance = request.chance(bucket, left * share**0.5 * _RUNNER_UP_PRIOR)
        draft.add(parent, token, self.source, bucket, min(left, chance))

    def borrowed(self, least: float, most: int) -> list[int]:
        """The likeliest tokens that other drafters have after this chain's end, for as long as
        their chance, once that end is reached, is above `least`."""
        draft, node = self.draft, self.node
        floor = least * draft.reached(node)
        tokens: list[int] = []
        while len(tokens) < min(most, self.request.limit - len(self.ahead) - 1):
            child = draft.likeliest_child(node)
            if child is None or draft.acceptance[child] <= floor:
                break
            tokens.append(draft.tokens[node := child])
        return tokens
