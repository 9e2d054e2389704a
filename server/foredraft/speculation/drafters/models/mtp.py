"""`draft-mtp`: a model's own multi-token prediction layer, on its last hidden state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foredraft.contracts.runner import BatchEntry, Features
from foredraft.speculation.drafter import Gate
from foredraft.speculation.drafters.models.chain import Chain, worth_extending
from foredraft.speculation.drafters.models.chained_head import ChainedHead
from foredraft.speculation.drafters.models.feature_feed import Rows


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


class LayeredMtpDrafter(MtpDrafter):
    """A model with several MTP layers, of which the nth makes the nth draft token.

    llama.cpp runs one layer in a pass, and the layers share their cells. So each layer's pass takes
    the same rows again, once they have been removed.
    """

    @property
    def _layers(self) -> range:
        return range(self.head.model.all_layers - self.head.model.layers)

    def _switch_to(self, layer: int, entries: list[BatchEntry]) -> None:
        for entry in entries if layer else ():
            self.head.truncate(entry.slot, entry.start)
        self.head.use_mtp_layer(layer)

    def _write(self, rows: Sequence[Rows]) -> None:
        entries, features = self._pairs(rows)
        for layer in self._layers:
            self._switch_to(layer, entries)
            self.head.decode_pairs(entries, features)

    def _draft(self, chains: Sequence[Chain], gate: Gate) -> None:
        """The latest row stays in the backlog, since not every layer may get to see it here."""
        backlogs = [(c.sequence, (self.feed.behind(c.sequence) or 0) - 1) for c in chains]
        if earlier := [self.feed.take(sequence, rows) for sequence, rows in backlogs if rows]:
            self._feed(earlier)
        pairs = [self._pairs([self.feed.latest(chain.sequence)]) for chain in chains]
        pairs_of = {c: (entry, rows) for c, ([entry], rows) in zip(chains, pairs, strict=True)}
        for layer in self._layers:
            if layer and not (chains := worth_extending(chains, gate)):
                break
            going = [(chain, *pairs_of[chain]) for chain in chains]
            entries = [replace(e, tokens=[*e.tokens, *c.ahead]) for c, e, _ in going]
            self._switch_to(layer, entries)
            outputs = self.head.decode_last(entries, np.concatenate([rows for *_, rows in going]))
            pairs_of = {
                chain: (entry, np.vstack([rows, hidden]))
                for (chain, entry, rows), (row, hidden) in zip(going, outputs, strict=True)
                if chain.extend(row)
            }
            chains = list(pairs_of)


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
