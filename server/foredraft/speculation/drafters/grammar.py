"""`grammar`: the tokens that a request's grammar forces are a draft like any other."""

from collections.abc import Sequence

from foredraft.contracts.runner import ROOT
from foredraft.speculation.acceptance import TokenFeatures
from foredraft.speculation.drafter import Drafter, DraftRequest, Gate


class GrammarDrafter(Drafter):
    name = "grammar"

    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        features = TokenFeatures(self.name, flags=("forced",))
        for request in requests:
            request.add_chain(ROOT, request.sequence.sampler.forced()[: request.limit], features)
