"""What the drafters that read the target's features share: when to run, and how to draft."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import ROOT, Logits, State
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner
from foredraft.speculation.cost_curve import CostCurve
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import Drafter, DraftRequest, Prices, SequenceView
from foredraft.speculation.drafters.chain import Chain
from foredraft.speculation.drafters.payoff import Payoff
from foredraft.speculation.drafters.shortlist import Shortlists
from foredraft.speculation.feature_feed import FeatureFeed, Rows

# A head that has not been worth running for this many steps is no longer fed long prompts.
_PATIENCE = 256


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
        self._payoff = Payoff(self.name)
        self._shortlists = Shortlists(head.model.vocabulary.size)
        self._idle_steps = 0
        # The rows that each sequence may bring to a pass that they all share.
        self._few = min(16, head.limits.batch_rows // head.limits.slots - self.offset)
        self._sample = np.random.default_rng(0).standard_normal((16, aux.width), np.float32)
        self._feed_curve = self._measure(
            lambda rows: self._write([Rows(0, 0, self._sample[:rows], [0] * (rows + 1))])
        )
        self._draft_curve = self._measure(self._try_drafting)
        kv_cache.consumers.append(self.feed)

    @abstractmethod
    def _write(self, rows: Sequence[Rows]) -> None:
        """Puts the rows into the head's cache."""

    @abstractmethod
    def _draft(self, chains: Sequence[Chain], prices: Prices) -> None:
        """Feeds each sequence's last few rows, and drafts."""

    @abstractmethod
    def _try_drafting(self, rows: int) -> None:
        """A drafting pass of about this many rows in the empty slot 0, to be timed."""

    @abstractmethod
    def _token_seconds(self, request: DraftRequest, sharing: int) -> float:
        """What a sequence's first draft token costs, when this many share the passes."""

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
        self._payoff.forget(sequence)
        self._shortlists.forget(sequence)

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        self._idle_steps += 1
        chains = [Chain(request, self.name, self._payoff) for request in requests]
        ready = [chain for chain in chains if self._is_worth_it(chain.request, prices, len(chains))]
        self.feed.in_use = self._idle_steps < _PATIENCE
        if ready:
            self._run(ready, prices)
        return [chain.draft for chain in chains]

    def _run(self, chains: Sequence[Chain], prices: Prices) -> None:
        sequences = [chain.sequence for chain in chains]
        try:
            for sequence in sequences:
                if (self.feed.behind(sequence) or 0) > self._few:
                    self.feed.catch_up(sequence, 1)
            with self._shortlists.applied([chain.request for chain in chains]):
                self._draft(chains, prices)
        except ModelFailedError as error:
            self.feed.recover(sequences, error)
        finally:
            for sequence in sequences:
                self.feed.drop_draft(sequence.slot)

    def _is_worth_it(self, request: DraftRequest, prices: Prices, sharing: int) -> bool:
        behind = self.feed.behind(request.sequence)
        if behind is None or (not behind and self.needs_latest_row):
            return False
        # Every token that a draft gains is also a row to feed.
        row_seconds = self._feed_curve.row_seconds()
        seconds = self._token_seconds(request, sharing) + row_seconds
        if self._payoff.should_go_on(request, request.draft, ROOT, prices, seconds):
            self._idle_steps = 0
        return self._payoff.should_start(request, prices, seconds, max(0, behind - 1) * row_seconds)

    def _extend(
        self, chain: Chain, row: Logits, prices: Prices, confidence: float | None = None
    ) -> bool:
        """Adds the token for this row, and returns whether another may follow it."""
        if not chain.extend(row, confidence):
            return False
        chain.offer_runner_up(row, prices)
        return not chain.full

    def _feed(self, rows: Sequence[Rows]) -> None:
        with self._timed(self._feed_curve, sum(len(part.features) for part in rows)):
            self._write(rows)

    @staticmethod
    @contextmanager
    def _timed(curve: CostCurve, rows: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        curve.observe(rows, 0, 0, time.perf_counter() - started)

    def _measure(self, run: Callable[[int], None]) -> CostCurve:
        best: dict[int, float] = {}
        for rows in (1, 4, 16) * 3:
            started = time.perf_counter()
            run(rows)
            best[rows] = min(time.perf_counter() - started, best.get(rows, float("inf")))
            self.head.truncate(0, 0)
        return CostCurve(list(best.items()))
