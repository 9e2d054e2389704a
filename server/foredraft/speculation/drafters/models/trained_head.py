"""What the drafters that read the target's features share."""

import time
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from foredraft.contracts.cost_model import RunningMean
from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import State
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner, drafted_tokens
from foredraft.speculation.drafter import Drafter, DraftRequest, Gate, SequenceView
from foredraft.speculation.drafters.models.chain import Chain
from foredraft.speculation.drafters.models.feature_feed import FeatureFeed, Rows
from foredraft.speculation.drafters.models.shortlist import Shortlists


class TrainedHead(Drafter):
    name: str
    # The head's position for a row of features, less that row's.
    offset = 0
    # Whether its first drafting pass takes the latest row, which must then not be fed before.
    needs_latest_row = True

    def __init__(self, head: HeadRunner, aux: AuxHiddenStates, kv_cache: KvCache) -> None:
        self.head = head
        self.feed = FeatureFeed(head, aux, kv_cache.tokens, self._feed, self.offset)
        self.warnings = self.feed.warnings
        self._shortlists = Shortlists(head.model.vocabulary.size, drafted_tokens(head.model))
        # The rows that each sequence may bring to a pass that they all share.
        self._few = min(16, head.limits.batch_rows // head.limits.slots - self.offset)
        self._sample = np.random.default_rng(0).standard_normal((16, aux.width), np.float32)
        self._row_seconds = RunningMean()
        # The first pass builds the graph.
        for write in (self._write, self._feed):
            write([Rows(0, 0, self._sample, [0] * 17)])
            head.truncate(0, 0)
        kv_cache.consumers.append(self.feed)

    @abstractmethod
    def _write(self, rows: Sequence[Rows]) -> None:
        """Puts the rows into the head's cache."""

    @abstractmethod
    def _draft(self, chains: Sequence[Chain], gate: Gate) -> None:
        """Feeds each sequence's last few rows, and drafts."""

    def probe(self) -> State:
        """The head's cells for a few fixed rows, in the empty slot 0."""
        self._write([Rows(0, 0, self._sample[:4], [0] * 5)])
        state = self.head.save(0, partial=False)
        self.head.truncate(0, 0)
        return state

    def begin(self, sequence: SequenceView) -> None:
        self.feed.sequences.add(sequence)

    def end(self, sequence: SequenceView) -> None:
        self.feed.sequences.discard(sequence)
        self._shortlists.forget(sequence)

    def set_paying(self, paying: bool) -> None:
        self.feed.in_use = paying

    def backlog_seconds(self, request: DraftRequest) -> float | None:
        behind = self.feed.behind(request.sequence)
        if behind is None or (not behind and self.needs_latest_row):
            return None
        return behind * self._row_seconds.mean()

    def catch_up(self, sequence: SequenceView) -> bool:
        try:
            if (self.feed.behind(sequence) or 0) > self._few:
                self.feed.catch_up(sequence, 1)
        except ModelFailedError as error:
            self.feed.recover([sequence], error)
            return False
        return True

    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        sequences = [request.sequence for request in requests]
        try:
            with self._shortlists.applied(requests):
                self._draft([Chain(request, self.name) for request in requests], gate)
        except ModelFailedError as error:
            self.feed.recover(sequences, error)
        finally:
            for sequence in sequences:
                self.feed.drop_draft(sequence.slot)

    def _feed(self, rows: Sequence[Rows]) -> None:
        started = time.perf_counter()
        self._write(rows)
        self._row_seconds.fade()
        self._row_seconds.add(time.perf_counter() - started, sum(len(p.features) for p in rows))
