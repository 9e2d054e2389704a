"""`draft-dflash`: fills a block of masks in one pass, attending to the target's features."""

import math
from collections.abc import Sequence

import numpy as np

from foredraft.contracts.runner import BatchEntry, Logits
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner, mask_token
from foredraft.speculation.drafter import DraftRequest, Prices
from foredraft.speculation.drafters.chain import Chain
from foredraft.speculation.drafters.trained_head import TrainedHead
from foredraft.speculation.feature_feed import Rows

_DEFAULT_BLOCK = 16
# Under the measured schedule a block has this many tokens beyond those that are usually worth
# verifying, since each costs a row of every layer and of the output.
_SPARE_TOKENS = 2


class DflashDrafter(TrainedHead):
    """A block is the last committed token, called its anchor, and then masks."""

    name = "draft-dflash"
    needs_latest_row = False

    def __init__(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> None:
        metadata = head.model.vocabulary.metadata
        head.set_causal(metadata("dflash.attention.causal") == "true")
        self._block = int(metadata("dflash.block_size") or _DEFAULT_BLOCK)
        self._mask = mask_token(head.model) or 0
        self._first_row = self._rows_before_draft(head)
        # Running means: the tokens of a block that are worth a row, and the tokens that it gains
        # for each one that its first token does.
        self._useful, self._yield = float(self._block), 2.0
        super().__init__(head, aux, kv_cache)

    @staticmethod
    def _rows_before_draft(head: HeadRunner) -> int:
        return 1

    def _write(self, rows: Sequence[Rows]) -> None:
        entries = [BatchEntry(part.slot, part.start, [0] * len(part.features)) for part in rows]
        self.head.inject(entries, np.concatenate([part.features for part in rows]))

    def _entry(self, slot: int, start: int, anchor: int, rows: int) -> BatchEntry:
        return BatchEntry(slot, start, [anchor], True, [self._mask] * (rows - 1))

    def _try_drafting(self, rows: int) -> None:
        self.head.decode([self._entry(0, 0, 0, rows)])

    def _block_rows(self, request: DraftRequest) -> int:
        tokens = request.config.draft_max
        if request.measured:
            useful = math.ceil(self._useful) + _SPARE_TOKENS
            tokens = min(tokens, max(useful, request.config.draft_min))
        return min(self._block, self._first_row + tokens)

    def _token_seconds(self, request: DraftRequest, sharing: int) -> float:
        drafting = self._draft_curve.seconds(sharing * self._block_rows(request))
        return (self._feed_curve.seconds(sharing) + drafting) / sharing / self._yield

    def _draft(self, chains: Sequence[Chain], prices: Prices) -> None:
        sequences = [chain.sequence for chain in chains]
        if backlog := [self.feed.take(s) for s in sequences if self.feed.behind(s)]:
            self._feed(backlog)
        # DSpark aborts unless the blocks of a pass have one size.
        longest = max(self._block_rows(chain.request) for chain in chains)
        rows = min(longest, self.head.limits.batch_rows // len(chains))
        entries = [self._entry(s.slot, len(s.tokens) - 1, s.tokens[-1], rows) for s in sequences]
        with self._timed(self._draft_curve, rows * len(entries)):
            logits = self.head.decode(entries)
        self._read_blocks(chains, logits.reshape(len(entries), rows, -1), prices)
        for chain in chains:
            self._learn_length(chain, prices)

    def _read_blocks(self, chains: Sequence[Chain], blocks: Logits, prices: Prices) -> None:
        for chain, block in zip(chains, blocks, strict=True):
            for row in block[self._first_row :]:
                if not self._extend(chain, row, prices) or not self._is_promising(chain, prices):
                    break

    @staticmethod
    def _is_promising(chain: Chain, prices: Prices) -> bool:
        """Whether the last token is worth a row. Reading another row takes time too."""
        gain = chain.draft.acceptance[chain.node] * prices.token_seconds
        return (
            not chain.request.measured or gain > prices.row_seconds * chain.sequence.rows_per_token
        )

    def _learn_length(self, chain: Chain, prices: Prices) -> None:
        draft = chain.draft
        chances = [draft.acceptance[node] for node in draft.path_to(chain.node)]
        if chain.request.measured and chances and chances[0]:
            useful = len(chances) - (not self._is_promising(chain, prices))
            self._useful += 0.1 * (useful - self._useful)
            self._yield += 0.1 * (sum(chances) / chances[0] - self._yield)
