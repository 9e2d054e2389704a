"""`ngram-simple`: the m tokens that followed the latest occurrence of the last n."""

from collections.abc import Sequence

from foredraft.speculation.drafter import DraftRequest
from foredraft.speculation.drafters.ngram import NgramDrafter


class NgramSimpleDrafter(NgramDrafter):
    name = "ngram-simple"

    def continuation(self, request: DraftRequest, size_m: int) -> Sequence[int]:
        sequence = request.sequence
        positions = self.occurrences(sequence)
        if len(positions) < (request.config.ngram_min_hits or 1):
            return ()
        return sequence.tokens[positions[0] : positions[0] + size_m]
