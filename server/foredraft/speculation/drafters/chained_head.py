"""Heads that read a token with the features before it, and go on from their own hidden state."""

from collections.abc import Sequence

import numpy as np

from foredraft.contracts.runner import BatchEntry, Features
from foredraft.speculation.drafter import DraftRequest, Prices
from foredraft.speculation.drafters.chain import Chain
from foredraft.speculation.drafters.trained_head import TrainedHead
from foredraft.speculation.feature_feed import Rows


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

    def _first_pass(self, rows: Sequence[Rows]) -> tuple[list[BatchEntry], Features]:
        """The pass that makes the first draft tokens. Some graphs ignore which rows are marked as
        outputs and return the first ones, so all its rows are outputs."""
        entries, features = self._pairs(rows)
        entries = [BatchEntry(s.slot, s.start, s.tokens[:1], True, s.tokens[1:]) for s in entries]
        return entries, features

    def _write(self, rows: Sequence[Rows]) -> None:
        self.head.decode_pairs(*self._pairs(rows))

    def _try_drafting(self, rows: int) -> None:
        features = np.ones((rows, self.head.model.hidden_width), np.float32)
        self.head.decode_pairs([BatchEntry(0, 0, [0], True, [0] * (rows - 1))], features)

    def _token_seconds(self, request: DraftRequest, sharing: int) -> float:
        return self._draft_curve.seconds(sharing) / sharing

    def _draft(self, chains: Sequence[Chain], prices: Prices) -> None:
        entries, features = self._first_pass([self.feed.take(chain.sequence) for chain in chains])
        while entries:
            with self._timed(self._draft_curve, len(features)):
                logits = self.head.decode_pairs(entries, features)
            hidden, going_on, last = self.head.hidden(len(logits)), [], -1
            for chain, entry in zip(chains, entries, strict=True):
                last += entry.output_rows
                seconds = self._token_seconds(chain.request, len(chains))
                if self._extend(chain, logits[last], prices) and chain.pays_to_go_on(
                    prices, seconds
                ):
                    position = entry.start + entry.rows - 1 + self.stride
                    going_on.append(
                        (chain, BatchEntry(entry.slot, position, chain.ahead[-1:], True), last)
                    )
            chains = [chain for chain, _, _ in going_on]
            entries = [entry for _, entry, _ in going_on]
            features = hidden[[row for _, _, row in going_on]]
