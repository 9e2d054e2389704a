"""DFlash, DFlash2, DSpark and LiliCorr: a block of masks, filled from the target's features."""

import math
from collections.abc import Sequence

import numpy as np

from foredraft.contracts.cost_model import RunningMean
from foredraft.contracts.gguf_header import GgufHeader
from foredraft.contracts.runner import BatchEntry, Features, spread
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
    """A block is the last committed token, called its anchor, and then masks.

    llama.cpp's graph takes either features or tokens, so a step needs two passes. The first
    computes only keys and values.
    """

    needs_latest_row = False
    # The rows of a block that come before its first draft token.
    _first_row = 1

    def __init__(
        self,
        name: str,
        header: GgufHeader,
        head: HeadRunner,
        aux: AuxHiddenStates,
        kv_cache: KvCache,
    ) -> None:
        self.name = name
        head.set_causal(header.setting("attention.causal") is True)
        self._block: int = header.setting("block_size") or _DEFAULT_BLOCK
        self._mask = mask_token(head.model) or 0
        # How many of a block's tokens are worth a row.
        self._useful = RunningMean()
        self._configure(header, head)
        super().__init__(head, aux, kv_cache)

    def _configure(self, header: GgufHeader, head: HeadRunner) -> None:
        """Before the head's first pass."""

    def _write(self, rows: Sequence[Rows]) -> None:
        entries = [BatchEntry(part.slot, part.start, [0] * len(part.features)) for part in rows]
        self.head.inject(entries, np.concatenate([part.features for part in rows]))

    def _blocks(self, chains: Sequence[Chain], rows: int, *, logits: bool) -> list[BatchEntry]:
        masks = [self._mask] * (rows - 1)
        anchors = [(c.sequence.slot, len(c.sequence.tokens) - 1, c.sequence.tokens) for c in chains]
        if logits:
            return [BatchEntry(slot, at, text[at:], True, masks) for slot, at, text in anchors]
        return [BatchEntry(slot, at, [text[at], *masks]) for slot, at, text in anchors]

    def _block_rows(self, request: DraftRequest) -> int:
        tokens = request.config.draft_max
        if request.measured:
            useful = math.ceil(self._useful.mean(self._block)) + _SPARE_TOKENS
            tokens = min(tokens, max(useful, request.config.draft_min))
        return min(self._block, self._first_row + tokens)

    def _draft(self, chains: Sequence[Chain], gate: Gate) -> None:
        # Only plain DFlash can take blocks of several sizes in one pass: the others abort.
        rows = max(self._block_rows(chain.request) for chain in chains)
        per_pass = self.head.limits.batch_rows // rows
        for first in range(0, len(chains), per_pass):
            together = chains[first : first + per_pass]
            behind = [chain.sequence for chain in together if self.feed.behind(chain.sequence)]
            if backlog := [self.feed.take(sequence) for sequence in behind]:
                self._feed(backlog)
            self._fill_blocks(together, rows, backlog)
        for chain in chains:
            draft, least = chain.request.draft, chain.request.break_even
            if chain.request.measured:
                path = draft.path_to(chain.node)
                self._useful.observe(sum(draft.acceptance[node] > least for node in path))

    def _fill_blocks(self, chains: Sequence[Chain], rows: int, fed: Sequence[Rows]) -> None:
        """Runs a block for each chain, and extends the chain. The pass before took `fed`."""
        logits = self.head.decode(self._blocks(chains, rows, logits=True))
        for chain, block in zip(chains, np.split(logits, len(chains)), strict=True):
            for row in block[self._first_row :]:
                if not chain.extend(row):
                    break


class DsparkDrafter(DflashDrafter):
    """Each token sees the one before it, and states its confidence."""

    def _configure(self, header: GgufHeader, head: HeadRunner) -> None:
        # Unless the file says otherwise, the anchor's own row holds the first draft token.
        self._first_row = int(header.setting("sample_from_anchor") is False)
        # Without a confidence head, a draft token's own probability stands in.
        self._confident = "conf_proj.weight" in header.tensors

    def _fill_blocks(self, chains: Sequence[Chain], rows: int, fed: Sequence[Rows]) -> None:
        logits = self.head.decode(self._blocks(chains, rows, logits=True))
        # The graph hands its confidences over in place of a hidden state.
        stated = self.head.hidden(len(logits))[:, 0].tolist() if self._confident else None
        for number, chain in enumerate(chains):
            for index in range(number * rows + self._first_row, (number + 1) * rows):
                row, confidence = logits[index], stated[index] if stated else None
                # The graph worked out the next row for this one's likeliest token.
                if not chain.extend(row, confidence) or chain.ahead[-1] != row.argmax():
                    break


class Dflash2Drafter(DflashDrafter):
    """A selector scores each position's top candidates after each of the position's before it.

    The graph hands this lattice over in place of a hidden state. A row has k candidates, and then
    k scores for each of the previous row's. After the anchor, the first k scores hold.
    """

    _top_k_key = "dflash.selector_top_k"

    def _configure(self, header: GgufHeader, head: HeadRunner) -> None:
        self._top_k: int = header.metadata[self._top_k_key]
        head.return_every_hidden_row()
        # No logits are fetched, so a device need not pick their top candidates.
        head.fetch_whole_rows()

    def _fill_blocks(self, chains: Sequence[Chain], rows: int, fed: Sequence[Rows]) -> None:
        self.head.decode(self._blocks(chains, rows, logits=False))
        self._walk(chains, self.head.hidden(len(chains) * rows))

    def _walk(self, chains: Sequence[Chain], lattices: Features) -> None:
        k, size = self._top_k, self.head.model.vocabulary.size
        for chain, lattice in zip(chains, np.split(lattices, len(chains)), strict=True):
            previous = 0
            for row in lattice[1:]:
                candidates = row[:k].astype(np.int32)
                scores = row[k : k + k * k].reshape(k, k)[previous]
                # The sampler's bans can leave none of the candidates.
                if not chain.extend(spread(scores, candidates, size)) or (
                    chain.ahead[-1] not in candidates
                ):
                    break
                previous = candidates.tolist().index(chain.ahead[-1])


class LilicorrDrafter(Dflash2Drafter):
    """A small transformer scores the lattice. It reads a whole block, and the fused features of the
    position before the anchor, which the pass that feeds them returns."""

    needs_latest_row = True
    _top_k_key = "lilicorr.candidate_topk"

    def _block_rows(self, request: DraftRequest) -> int:
        return self._block

    def _fill_blocks(self, chains: Sequence[Chain], rows: int, fed: Sequence[Rows]) -> None:
        ends = np.cumsum([len(part.features) for part in fed])
        latest = self.head.hidden(int(ends[-1]))[ends - 1]
        self.head.decode_pairs(self._blocks(chains, rows, logits=False), latest.repeat(rows, 0))
        self._walk(chains, self.head.hidden(len(chains) * rows))


DRAFTER_OF_VARIANT = {
    "dflash": DflashDrafter,
    "dflash2": Dflash2Drafter,
    "dspark": DsparkDrafter,
    "lilicorr": LilicorrDrafter,
}
