"""Heads that read a token with the features before it, and go on from their own hidden state."""

from collections.abc import Sequence

import numpy as np

from foredraft.contracts.runner import Span
from foredraft.llama.batch import Features
from foredraft.speculation.drafters.trained_head import Chain, TrainedHead
from foredraft.speculation.feature_feed import Rows
from foredraft.speculation.session import Prices, Session


class ChainedHead(TrainedHead):
    # How far each guess moves the position on.
    stride = 1

    def _pairs(self, rows: Sequence[Rows]) -> tuple[list[Span], Features]:
        """The rows, each with the token after it."""
        spans = []
        for part in rows:
            following = part.tokens[part.start + 1 : part.start + 1 + len(part.features)]
            spans.append(Span(part.slot, part.start + self.offset, following))
        return spans, np.concatenate([part.features for part in rows])

    def _first_pass(self, rows: Sequence[Rows]) -> tuple[list[Span], Features]:
        """The pass that makes the first guesses. Some graphs ignore which rows are marked as
        outputs and return the first ones, so all its rows are outputs."""
        spans, features = self._pairs(rows)
        spans = [Span(s.slot, s.start, s.tokens[:1], True, s.tokens[1:]) for s in spans]
        return spans, features

    def _write(self, rows: Sequence[Rows]) -> None:
        self.head.decode_pairs(*self._pairs(rows))

    def _try_guessing(self, rows: int) -> None:
        features = np.ones((rows, self.head.model.hidden_width), np.float32)
        self.head.decode_pairs([Span(0, 0, [0], True, [0] * (rows - 1))], features)

    def _guess_seconds(self, session: Session, sharing: int) -> float:
        return self._guess_curve.seconds(sharing) / sharing

    def _guess(self, chains: Sequence[Chain], prices: Prices) -> None:
        spans, features = self._first_pass([self.feed.take(chain.session) for chain in chains])
        while spans:
            with self._timed(self._guess_curve, len(features)):
                logits = self.head.decode_pairs(spans, features)
            hidden, going_on, last = self.head.hidden(len(logits)), [], -1
            for chain, span in zip(chains, spans, strict=True):
                last += span.output_rows
                seconds = self._guess_seconds(chain.session, len(chains))
                if self._extend(chain, logits[last], prices) and self._payoff.should_go_on(
                    chain.session, chain.node, prices, seconds
                ):
                    position = span.start + span.rows - 1 + self.stride
                    going_on.append(
                        (chain, Span(span.slot, position, chain.ahead[-1:], True), last)
                    )
            chains = [chain for chain, _, _ in going_on]
            spans = [span for _, span, _ in going_on]
            features = hidden[[row for _, _, row in going_on]]
