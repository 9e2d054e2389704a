"""`draft-mtp`: a model's own multi-token prediction layer, on its last hidden state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foredraft.contracts.runner import BatchEntry, Features
from foredraft.speculation.drafters.chained_head import ChainedHead
from foredraft.speculation.feature_feed import Rows


class MtpDrafter(ChainedHead):
    """Position p holds token p with the hidden state of p - 1."""

    name = "draft-mtp"
    offset = 1

    def _pairs(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        # The first token has no hidden state before it, and gets zeros.
        whole = [
            part
            if part.start
            else replace(part, start=-1, features=np.pad(part.features, ((1, 0), (0, 0))))
            for part in rows
        ]
        return super()._pairs(whole)

    def _first_pass(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        """The output layer outweighs the rest of the head, so only the last rows go through it."""
        entries, features = self._pairs(rows)
        last = np.cumsum([entry.rows for entry in entries]) - 1
        if earlier := [
            replace(entry, tokens=entry.tokens[:-1]) for entry in entries if entry.rows > 1
        ]:
            with self._timed(self._feed_curve, len(features) - len(entries)):
                self.head.decode_pairs(earlier, np.delete(features, last, axis=0))
        entries = [BatchEntry(s.slot, s.start + s.rows - 1, s.tokens[-1:], True) for s in entries]
        return entries, features[last]


class AssistantDrafter(ChainedHead):
    """Gemma 4's MTP head attends to the target's own cells, so only the latest row matters to it,
    and all its draft tokens are made at one position."""

    name = "draft-mtp"
    offset = 1
    stride = 0

    def _pairs(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        latest = [
            replace(part, start=part.start + len(part.features) - 1, features=part.features[-1:])
            for part in rows
        ]
        return super()._pairs(latest)

    def _write(self, rows: Sequence[Rows]) -> None:
        """It has no cache of its own."""
