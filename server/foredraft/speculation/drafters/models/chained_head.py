"""Heads that read a token with the features before it, and go on from their own hidden state."""

from collections.abc import Sequence

import numpy as np

from foredraft.contracts.runner import BatchEntry, Features
from foredraft.speculation.drafter import Gate
from foredraft.speculation.drafters.models.chain import Chain, worth_extending
from foredraft.speculation.drafters.models.feature_feed import Rows
from foredraft.speculation.drafters.models.trained_head import TrainedHead


class ChainedHead(TrainedHead):
    # How far each draft token moves the position on.
    stride = 1

    def _pairs(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        """The rows, each with the token after it."""
        entries = []
        for part in rows:
            following = part.tokens[part.start + 1 : part.start + 1 + len(part.features)]
            entries.append(BatchEntry(part.slot, part.start + self.offset, following))
        return entries, np.concatenate([part.features for part in rows])

    def _write(self, rows: Sequence[Rows]) -> None:
        self.head.decode_pairs(*self._pairs(rows))

    def _draft(self, chains: Sequence[Chain], gate: Gate) -> None:
        """One pass reads the accepted tokens and drafts the first new one. Some graphs ignore
        which rows are marked as outputs and return the first ones, so all its rows are outputs."""
        sequences = [chain.sequence for chain in chains]
        rows = sum((self.feed.behind(each) or 0) + self.offset for each in sequences)
        if rows > self.head.limits.output_rows:
            for sequence in sequences:
                self.feed.catch_up(sequence, 1)
        entries, features = self._pairs([self.feed.take(sequence) for sequence in sequences])
        entries = [BatchEntry(e.slot, e.start, e.tokens[:1], True, e.tokens[1:]) for e in entries]
        while chains:
            logits = self.head.decode_pairs(entries, features)
            hidden, following, last = self.head.hidden(len(logits)), {}, -1
            for chain, entry in zip(chains, entries, strict=True):
                last += entry.output_rows
                if chain.extend(logits[last]):
                    position = entry.start + entry.rows - 1 + self.stride
                    following[chain] = (
                        BatchEntry(entry.slot, position, chain.ahead[-1:], True),
                        last,
                    )
            chains = worth_extending(list(following), gate)
            entries = [following[chain][0] for chain in chains]
            features = hidden[[following[chain][1] for chain in chains]]


class Eagle3Drafter(ChainedHead):
    """One decoder layer on the fused inputs of three of the target's layers. Position p holds the
    features of p with token p + 1."""

    name = "draft-eagle3"

    def _pairs(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        entries, features = super()._pairs(rows)
        return entries, self.head.encode(features)
