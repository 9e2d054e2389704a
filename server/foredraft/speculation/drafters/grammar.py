"""`grammar`: the tokens that a request's grammar forces are a draft like any other."""

from collections.abc import Sequence

from foredraft.contracts.runner import ROOT
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import Drafter, DraftRequest, Prices


class GrammarDrafter(Drafter):
    name = "grammar"

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        return [self._draft(request) for request in requests]

    def _draft(self, request: DraftRequest) -> Draft:
        draft, node = request.draft.copy(), ROOT
        # The grammar forces bytes, and the model may still spell them with other tokens.
        chance = request.chance(self.name, 0.95)
        for token in request.sequence.sampler.forced()[: request.limit]:
            node = draft.add(node, token, self.name, self.name, chance)
        return draft
