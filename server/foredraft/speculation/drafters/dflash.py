"""`draft-dflash`: fills a block of masks in one pass, attending to the target's features."""

import math
from collections.abc import Sequence

import numpy as np

from foredraft.contracts.runner import Logits, Span
from foredraft.llama.head_runner import HeadRunner, mask_token
from foredraft.llama.taps import Taps
from foredraft.speculation.drafters.trained_head import Chain, TrainedHead
from foredraft.speculation.feature_feed import Rows
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.session import Prices, Session

_DEFAULT_BLOCK = 16
# Under the measured schedule a block has this many guesses beyond those that are usually worth
# verifying, since each costs a row of every layer and of the output.
_SPARE_GUESSES = 2


class DflashDrafter(TrainedHead):
    """A block is the last committed token, called its anchor, and then masks."""

    name = "draft-dflash"

    def __init__(self, head: HeadRunner, taps: Taps, memory: KvMemory) -> None:
        metadata = head.model.vocabulary.metadata
        head.set_causal(metadata("dflash.attention.causal") == "true")
        self._block = int(metadata("dflash.block_size") or _DEFAULT_BLOCK)
        self._mask = mask_token(head.model) or 0
        self._first_row = self._rows_before_guesses(head)
        # Running means: the guesses of a block that are worth a row, and the tokens that it gains
        # for each one that its first guess does.
        self._useful, self._yield = float(self._block), 2.0
        super().__init__(head, taps, memory)

    @staticmethod
    def _rows_before_guesses(head: HeadRunner) -> int:
        return 1

    def _write(self, rows: Sequence[Rows]) -> None:
        spans = [Span(part.slot, part.start, [0] * len(part.features)) for part in rows]
        self.head.inject(spans, np.concatenate([part.features for part in rows]))

    def _span(self, slot: int, start: int, anchor: int, rows: int) -> Span:
        return Span(slot, start, [anchor], True, [self._mask] * (rows - 1))

    def _try_guessing(self, rows: int) -> None:
        self.head.decode([self._span(0, 0, 0, rows)])

    def _block_rows(self, session: Session) -> int:
        guesses = session.config.draft_max
        if session.measured:
            useful = math.ceil(self._useful) + _SPARE_GUESSES
            guesses = min(guesses, max(useful, session.config.draft_min))
        return min(self._block, self._first_row + guesses)

    def _guess_seconds(self, session: Session, sharing: int) -> float:
        drafting = self._guess_curve.seconds(sharing * self._block_rows(session))
        return (self._feed_curve.seconds(sharing) + drafting) / sharing / self._yield

    def _guess(self, chains: Sequence[Chain], prices: Prices) -> None:
        sessions = [chain.session for chain in chains]
        self._feed([self.feed.take(session) for session in sessions])
        # DSpark aborts unless the blocks of a pass have one size.
        rows = min(max(map(self._block_rows, sessions)), self.head.limits.batch_rows // len(chains))
        spans = [self._span(s.slot, len(s.tokens) - 1, s.tokens[-1], rows) for s in sessions]
        with self._timed(self._guess_curve, rows * len(spans)):
            logits = self.head.decode(spans)
        self._read_blocks(chains, logits.reshape(len(spans), rows, -1), prices)
        for chain in chains:
            self._learn_length(chain, prices)

    def _read_blocks(self, chains: Sequence[Chain], blocks: Logits, prices: Prices) -> None:
        for chain, block in zip(chains, blocks, strict=True):
            for row in block[self._first_row :]:
                if not self._extend(chain, row, prices) or not self._is_promising(chain, prices):
                    break

    @staticmethod
    def _is_promising(chain: Chain, prices: Prices) -> bool:
        """Whether the last guess is worth a row. Reading another row takes time too."""
        session = chain.session
        gain = session.draft.reach[chain.node] * prices.token_seconds
        return not session.measured or gain > prices.row_seconds * session.lanes

    def _learn_length(self, chain: Chain, prices: Prices) -> None:
        draft = chain.session.draft
        reach = [draft.reach[node] for node in draft.path_to(chain.node)]
        if chain.session.measured and reach and reach[0]:
            useful = len(reach) - (not self._is_promising(chain, prices))
            self._useful += 0.1 * (useful - self._useful)
            self._yield += 0.1 * (sum(reach) / reach[0] - self._yield)
