"""`ngram-simple`: the m tokens that followed the latest occurrence of the last n."""

from collections.abc import Sequence

from foredraft.speculation.drafters.ngram import NgramDrafter
from foredraft.speculation.session import Session


class NgramSimpleDrafter(NgramDrafter):
    name = "ngram-simple"

    def continuation(self, session: Session, size_m: int) -> Sequence[int]:
        positions = self.occurrences(session)
        if len(positions) < (session.config.ngram_min_hits or 1):
            return ()
        return session.tokens[positions[0] : positions[0] + size_m]
