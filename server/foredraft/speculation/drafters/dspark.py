"""`draft-dspark`: DFlash in which each token sees the one before it, and states its confidence."""

from collections.abc import Sequence

from foredraft.contracts.runner import Logits
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner
from foredraft.speculation.drafter import Prices
from foredraft.speculation.drafters.chain import Chain
from foredraft.speculation.drafters.dflash import DflashDrafter


class DsparkDrafter(DflashDrafter):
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

    def _read_blocks(self, chains: Sequence[Chain], blocks: Logits, prices: Prices) -> None:
        rows = blocks.shape[1]
        # The graph hands its confidences over in place of a hidden state.
        stated = self.head.hidden(len(chains) * rows)[:, 0].tolist() if self._confident else None
        for number, (chain, block) in enumerate(zip(chains, blocks, strict=True)):
            for index in range(self._first_row, rows):
                confidence = stated[number * rows + index] if stated else None
                if (
                    not self._extend(chain, block[index], prices, confidence)
                    or not self._is_promising(chain, prices)
                    # The graph worked out the next row for this one's likeliest token.
                    or chain.ahead[-1] != block[index].argmax()
                ):
                    break
