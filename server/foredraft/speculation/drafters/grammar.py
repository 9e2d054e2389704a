"""`grammar`: the tokens that a request's grammar forces are a draft like any other."""

from collections.abc import Sequence

from foredraft.contracts.runner import ROOT
from foredraft.speculation.session import Prices, Session


class GrammarDrafter:
    name = "grammar"

    def begin(self, session: Session) -> None:
        """The sampler holds all the state."""

    def end(self, session: Session) -> None:
        """The sampler holds all the state."""

    def propose(self, sessions: Sequence[Session], prices: Prices) -> None:
        for session in sessions:
            node = ROOT
            # The grammar forces bytes, and the model may still spell them with other tokens.
            for token in session.sampler.forced()[: session.limit]:
                node = session.guess(node, token, self.name, self.name, 0.95)
