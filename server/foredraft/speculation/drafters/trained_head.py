"""What the drafters that read the target's features share: when to run, and how to guess."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import ROOT, Logits
from foredraft.llama.head_runner import HeadRunner
from foredraft.llama.taps import Taps
from foredraft.speculation.cost_curve import CostCurve
from foredraft.speculation.drafters.confidence import confident_guess
from foredraft.speculation.drafters.payoff import Payoff
from foredraft.speculation.feature_feed import FeatureFeed, Rows
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.session import Prices, Session

# A head that has not been worth running for this many steps is no longer fed long prompts.
_PATIENCE = 256
# How often a head's second choice is right when its first is wrong, until that is measured.
_RUNNER_UP_PRIOR = 0.3


@dataclass
class Chain:
    """One session's guesses in this step, and the node of the last one."""

    session: Session
    ahead: list[int] = field(default_factory=list)
    node: int = ROOT


class TrainedHead(ABC):
    name: str
    # The head's position for a row of features, less that row's.
    offset = 0

    def __init__(self, head: HeadRunner, taps: Taps, memory: KvMemory) -> None:
        self.head = head
        self.feed = FeatureFeed(head, taps, memory.tokens, self._feed, self.offset)
        self._payoff = Payoff(self.name)
        self._idle_steps = 0
        # The rows that each session may bring to a pass that they all share.
        self._few = min(16, head.limits.batch_rows // head.limits.slots - self.offset)
        features = np.random.default_rng(0).standard_normal((16, taps.width), np.float32)
        self._feed_curve = self._measure(
            lambda rows: self._write([Rows(0, 0, features[:rows], [0] * (rows + 1))])
        )
        self._guess_curve = self._measure(self._try_guessing)
        memory.followers.append(self.feed)

    @abstractmethod
    def _write(self, rows: Sequence[Rows]) -> None:
        """Puts the rows into the head's cache."""

    @abstractmethod
    def _guess(self, chains: Sequence[Chain], prices: Prices) -> None:
        """Feeds each session's last few rows, and drafts."""

    @abstractmethod
    def _try_guessing(self, rows: int) -> None:
        """A drafting pass of about this many rows in the empty slot 0, to be timed."""

    @abstractmethod
    def _guess_seconds(self, session: Session, sharing: int) -> float:
        """What a session's first guess costs, when this many share the passes."""

    def begin(self, session: Session) -> None:
        self.feed.sessions.add(session)

    def end(self, session: Session) -> None:
        self.feed.sessions.discard(session)
        self._payoff.forget(session)

    def propose(self, sessions: Sequence[Session], prices: Prices) -> None:
        self._idle_steps += 1
        ready = [s for s in sessions if self._is_worth_it(s, prices, len(sessions))]
        self.feed.in_use = self._idle_steps < _PATIENCE
        if not ready:
            return
        try:
            for session in ready:
                if self.feed.behind(session) > self._few:
                    self.feed.catch_up(session, 1)
            self._guess([Chain(session) for session in ready], prices)
        except ModelFailedError as error:
            self.feed.recover(ready, error)
        for session in ready:
            self.feed.drop_guesses(session.slot)

    def _is_worth_it(self, session: Session, prices: Prices, sharing: int) -> bool:
        behind = self.feed.behind(session)
        if not behind:
            return False
        # Every token that a guess gains is also a row to feed.
        row_seconds = self._feed_curve.row_seconds()
        seconds = self._guess_seconds(session, sharing) + row_seconds
        if not session.measured or self._payoff.gain(session, ROOT, prices, seconds) > 0:
            self._idle_steps = 0
        return self._payoff.should_start(session, prices, seconds, (behind - 1) * row_seconds)

    def _extend(
        self, chain: Chain, row: Logits, prices: Prices, confidence: float | None = None
    ) -> bool:
        """Adds the guess for this row, and returns whether another may follow it."""
        session, parent = chain.session, chain.node
        token, probability = session.sampler.guess(row, chain.ahead)
        confidence = probability if confidence is None else confidence
        if confidence < session.config.draft_p_min:
            return False
        chain.node = confident_guess(session, parent, token, self.name, confidence)
        self._payoff.track(session, chain.node)
        if session.measured and session.branches:
            self._add_runner_up(chain, parent, row, prices)
        chain.ahead.append(token)
        return len(chain.ahead) < session.limit

    def _add_runner_up(self, chain: Chain, parent: int, row: Logits, prices: Prices) -> None:
        """A second branch, where the first guess leaves enough room for it to pay for its row."""
        session, draft = chain.session, chain.session.draft
        reach = 1.0 if parent == ROOT else draft.reach[parent]
        left = 1 - draft.reach[chain.node] / reach if reach else 0.0
        key, prior = (self.name, "runner-up", int(left * 5)), left * _RUNNER_UP_PRIOR
        gain = reach * min(left, session.rates.chance(key, prior)) * prices.token_seconds
        if gain > prices.row_seconds * session.lanes:
            others = row.copy()
            others[draft.tokens[chain.node]] = -np.inf
            token, _ = session.sampler.guess(others, chain.ahead)
            session.guess(parent, token, self.name, key, prior)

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
