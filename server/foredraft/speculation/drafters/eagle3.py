"""`draft-eagle3`: one decoder layer on the fused inputs of three of the target's layers."""

from collections.abc import Sequence

from foredraft.contracts.runner import BatchEntry, Features
from foredraft.speculation.drafters.chained_head import ChainedHead
from foredraft.speculation.feature_feed import Rows


class Eagle3Drafter(ChainedHead):
    """Position p holds the features of p with token p + 1."""

    name = "draft-eagle3"

    def _pairs(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        entries, features = super()._pairs(rows)
        return entries, self.head.encode(features)
