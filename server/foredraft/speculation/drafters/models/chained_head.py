"""Heads that read a token with the features before it, and go on from their own hidden state."""

from collections.abc import Sequence

import numpy as np

from foredraft.contracts.runner import BatchEntry, Features
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner
from foredraft.speculation.drafter import Gate, SequenceView
from foredraft.speculation.drafters.models.chain import Chain, worth_extending
from foredraft.speculation.drafters.models.feature_feed import Rows
from foredraft.speculation.drafters.models.trained_head import TrainedHead


class ChainedHead(TrainedHead):
    # How far each draft token moves the position on.
    stride = 1

    def __init__(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> None:
        head.prune_graphs()
        super().__init__(head, aux, kv_cache)

    def _pairs(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        """The rows, each with the token after it."""
        entries = []
        for part in rows:
            following = part.tokens[part.start + 1 : part.start + 1 + len(part.features)]
            entries.append(BatchEntry(part.slot, part.start + self.offset, following))
        return entries, np.concatenate([part.features for part in rows])

    def _write(self, rows: Sequence[Rows]) -> None:
        self.head.decode_pairs(*self._pairs(rows))

    def _rows_behind(self, sequence: SequenceView) -> int:
        """A head with an offset has one more row at the start of a text."""
        behind = self.feed.behind(sequence) or 0
        return behind + self.offset * (behind == len(sequence.tokens) - 1)

    def _draft(self, chains: Sequence[Chain], gate: Gate) -> None:
        """One pass reads the accepted tokens and drafts the first new one."""
        sequences = [chain.sequence for chain in chains]
        rows = [self._rows_behind(sequence) for sequence in sequences]
        if not self.head.can_output(rows):
            for sequence in sequences:
                self.feed.catch_up(sequence, 1)
        entries, features = self._pairs([self.feed.take(sequence) for sequence in sequences])
        while True:
            outputs, following = self.head.decode_last(entries, features), {}
            for chain, entry, (row, hidden) in zip(chains, entries, outputs, strict=True):
                if chain.extend(row):
                    following[chain] = entry.start + entry.rows - 1 + self.stride, hidden
            if not (chains := worth_extending(list(following), gate)):
                return
            entries = [
                BatchEntry(chain.sequence.slot, following[chain][0], chain.ahead[-1:])
                for chain in chains
            ]
            features = np.concatenate([following[chain][1] for chain in chains])


class Eagle3Drafter(ChainedHead):
    """One decoder layer on the fused inputs of three of the target's layers. Position p holds the
    features of p with token p + 1."""

    name = "draft-eagle3"

    def _pairs(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        entries, features = super()._pairs(rows)
        return entries, self.head.encode(features)
