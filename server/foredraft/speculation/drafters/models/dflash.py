"""`draft-dflash` and `draft-dspark`: a block of masks, filled from the target's features."""

import math
from collections.abc import Sequence

import numpy as np

from foredraft.contracts.cost_model import RunningMean
from foredraft.contracts.runner import BatchEntry, Logits
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner, mask_token
from foredraft.speculation.drafter import DraftRequest, Gate
from foredraft.speculation.drafters.models.chain import Chain
from foredraft.speculation.drafters.models.feature_feed import Rows
from foredraft.speculation.drafters.models.trained_head import TrainedHead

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
        # How many of a block's tokens are worth a row.
        self._useful = RunningMean()
        super().__init__(head, aux, kv_cache)

    @staticmethod
    def _rows_before_draft(head: HeadRunner) -> int:
        return 1

    def _write(self, rows: Sequence[Rows]) -> None:
        entries = [BatchEntry(part.slot, part.start, [0] * len(part.features)) for part in rows]
        self.head.inject(entries, np.concatenate([part.features for part in rows]))

    def _entry(self, slot: int, start: int, anchor: int, rows: int) -> BatchEntry:
        return BatchEntry(slot, start, [anchor], True, [self._mask] * (rows - 1))

    def _block_rows(self, request: DraftRequest) -> int:
        tokens = request.config.draft_max
        if request.measured:
            useful = math.ceil(self._useful.mean(self._block)) + _SPARE_TOKENS
            tokens = min(tokens, max(useful, request.config.draft_min))
        return min(self._block, self._first_row + tokens)

    def _draft(self, chains: Sequence[Chain], gate: Gate) -> None:
        sequences = [chain.sequence for chain in chains]
        if backlog := [self.feed.take(s) for s in sequences if self.feed.behind(s)]:
            self._feed(backlog)
        # DSpark aborts unless the blocks of a pass have one size.
        longest = max(self._block_rows(chain.request) for chain in chains)
        rows = min(longest, self.head.limits.batch_rows // len(chains))
        entries = [self._entry(s.slot, len(s.tokens) - 1, s.tokens[-1], rows) for s in sequences]
        self._read_blocks(chains, self.head.decode(entries).reshape(len(entries), rows, -1))
        for chain in chains:
            draft, least = chain.request.draft, chain.request.break_even
            if chain.request.measured:
                path = draft.path_to(chain.node)
                self._useful.observe(sum(draft.acceptance[node] > least for node in path))

    def _read_blocks(self, chains: Sequence[Chain], blocks: Logits) -> None:
        for chain, block in zip(chains, blocks, strict=True):
            for row in block[self._first_row :]:
                if not chain.extend(row):
                    break


class DsparkDrafter(DflashDrafter):
    """Each token sees the one before it, and states its confidence."""

    name = "draft-dspark"

    def __init__(
        self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache, *, confident: bool
    ) -> None:
        """Without a confidence head, a draft token's own probability stands in."""
        self._confident = confident
        super().__init__(head, aux, kv_cache)

    @staticmethod
    def _rows_before_draft(head: HeadRunner) -> int:
        """Unless the file says otherwise, the anchor's own row holds the first draft token."""
        return int(head.model.vocabulary.metadata("dflash.sample_from_anchor") == "false")

    def _read_blocks(self, chains: Sequence[Chain], blocks: Logits) -> None:
        rows = blocks.shape[1]
        # The graph hands its confidences over in place of a hidden state.
        stated = self.head.hidden(len(chains) * rows)[:, 0].tolist() if self._confident else None
        for number, (chain, block) in enumerate(zip(chains, blocks, strict=True)):
            for index in range(self._first_row, rows):
                confidence = stated[number * rows + index] if stated else None
                # The graph worked out the next row for this one's likeliest token.
                row = block[index]
                if not chain.extend(row, confidence) or chain.ahead[-1] != row.argmax():
                    break
