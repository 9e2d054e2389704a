"""A draft that a model writes token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from foredraft.contracts.runner import ROOT, Logits
from foredraft.speculation.acceptance import TokenFeatures
from foredraft.speculation.drafter import DraftRequest, Gate, SequenceView


@dataclass(eq=False)
class Chain:
    request: DraftRequest
    source: str
    # This drafter's tokens so far, and the node of the last one.
    ahead: list[int] = field(default_factory=list)
    node: int = ROOT

    @property
    def sequence(self) -> SequenceView:
        return self.request.sequence

    def extend(self, row: Logits, confidence: float | None = None) -> bool:
        """Samples a token from the drafter's row and adds it, unless it is too unsure. Returns
        whether another may follow it."""
        request, parent = self.request, self.node
        token, probability = self.sequence.sampler.sample_draft(row, self.ahead)
        confidence = probability if confidence is None else confidence
        if confidence < request.config.draft_p_min:
            return False
        self.node = request.add(parent, token, self._features(confidence, "model"))
        # A second choice is seldom right more than half of the times that the first is wrong.
        if (
            request.measured
            and request.branching
            and request.potential(parent) > 2 * request.break_even
        ):
            others = row.copy()
            others[token] = -np.inf
            second, share = self.sequence.sampler.sample_draft(others, self.ahead)
            request.add(parent, second, self._features(share * (1 - confidence), "runner-up"))
        self.ahead.append(token)
        return len(self.ahead) < request.limit and (
            not request.measured or request.is_promising(self.node)
        )

    def _features(self, confidence: float, kind: str) -> TokenFeatures:
        flags = (
            kind,
            *["later"] * bool(self.ahead),
            *["sampled"] * (not self.sequence.sampler.is_greedy),
        )
        return TokenFeatures(self.source, confidence=confidence, flags=flags)

    def borrowed(self, least: float, most: int) -> list[int]:
        """The likeliest tokens that other drafters have after this chain's end, for as long as
        their probability, once that end is reached, is above `least`."""
        draft, node = self.request.draft, self.node
        floor = least * draft.reached(node)
        tokens: list[int] = []
        while len(tokens) < min(most, self.request.limit - len(self.ahead) - 1):
            child = draft.likeliest_child(node)
            if child is None or draft.acceptance[child] <= floor:
                break
            tokens.append(draft.tokens[node := child])
        return tokens


def worth_extending(chains: Sequence[Chain], gate: Gate) -> list[Chain]:
    verdicts = gate.worth_extending([(chain.request, chain.node) for chain in chains])
    return [chain for chain, pays in zip(chains, verdicts, strict=True) if pays]
