"""`learned`: drafts new text from what the target's earlier rows have taught it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from foredraft.contracts.runner import ROOT, Logits, spread
from foredraft.llama.heads.output_rows import read_probes
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import Drafter, DraftRequest, Prices, SequenceView, VerifiedRows
from foredraft.speculation.learning.basis import probe_tokens
from foredraft.speculation.learning.calibration import Calibration
from foredraft.speculation.learning.examples import NO_PARENT
from foredraft.speculation.learning.forecasting import Forecaster, LastRow, context_of
from foredraft.speculation.learning.growth import Growth
from foredraft.speculation.learning.learner import REPEAT, Learner
from foredraft.speculation.learning.mentions import Mentions
from foredraft.speculation.learning.misses import Miss, rejected_nodes
from foredraft.speculation.learning.mixer import Forecast
from foredraft.speculation.learning.rows import Labels, labels_of
from foredraft.speculation.learning.shapes import shapes_of
from foredraft.speculation.learning.store import Learners

# While it does not pay, it still forecasts at one step in this many, to notice a change.
_TRIAL_STRIDE, _BALANCE_MEMORY = 16, 32
# Taking examples may use this share of the passes' time. Beyond that, rows go unread.
_STUDY_SHARE, _MOST_CREDIT = 0.01, 0.005
# Until a sequence's speculation pays, only this share.
_UNPAID_STUDY_SHARE = 0.0025
# Further down a draft lies mostly copied text, which teaches little.
_STUDIED_DEPTH = 3
# One good trial makes up for this much.
_FIRST_BALANCE, _MOST_DEBT = 0.02, 0.004
# A draft model or head that runs after it finds most of its tokens anyway.
_SHARE_BESIDE_MODEL = 0.2
# The table alone wins about this share of what it expects to.
_SHARE_WITHOUT_HEAD = 0.6
# In seconds. Keeping a row takes longer only in a stall.
_MOST_KEEPING = 0.001
# Where a row has only its top candidates, the other logits are taken to be this far below them.
_BELOW_CANDIDATES = 2.0
_NO_LOGITS = np.full(1, -np.inf, np.float32)


@dataclass
class _Pupil:
    """A sequence that is drafted for."""

    learner: Learner
    # Whether it adds to the learner, and the number that its first example gets.
    teaches: bool
    since: int
    mentions: Mentions
    calibration: Calibration = field(default_factory=Calibration)
    row: LastRow | None = None
    # The number of the last row's example.
    example: int = NO_PARENT
    # This step's forecasts by the draft tokens before them, what they added, and what they cost.
    forecasts: dict[tuple[int, ...], Forecast] = field(default_factory=dict)
    growth: Growth | None = None
    cost: float = 0.0
    # What it took to keep the row for them, which is spent even if none is made.
    keeping_seconds: float = 0.0
    # Tokens gained by a step's forecasts, less their cost in tokens' time; and steps sat out.
    balance: float = 0.0
    idle_steps: int = 0

    def settle(self, offered: Draft | None) -> None:
        growth, cost, gain = self.growth, self.cost, 0.0
        self.growth, self.cost = None, 0.0
        if growth is not None:
            is_followed = offered is not None and offered.proposed_since(growth.draft) > 0
            gain = growth.gain * (_SHARE_BESIDE_MODEL if is_followed else 1)
            gain *= 1 if self.learner.head else _SHARE_WITHOUT_HEAD
        if gain or cost:
            self.balance += (gain - cost - self.balance) / _BALANCE_MEMORY
            self.balance = max(self.balance, -_MOST_DEBT)

    def score_forecasts(self, committed: Sequence[int]) -> None:
        forecasts, self.forecasts = self.forecasts, {}
        for ahead, forecast in forecasts.items():
            if len(ahead) < len(committed) and ahead == tuple(committed[: len(ahead)]):
                self.calibration.settle(forecast, committed[len(ahead)])
                if self.teaches:
                    self.learner.mixer.learn(forecast, committed[len(ahead)])

    @property
    def is_due(self) -> bool:
        """Whether it may forecast the next time that it is asked."""
        return self.balance >= 0 or self.idle_steps + 1 >= _TRIAL_STRIDE


class LearnedDrafter(Drafter):
    name = "learned"

    def __init__(self, learners: Learners, pieces: Sequence[bytes] = ()) -> None:
        self.learners = learners
        self.warnings = learners.warnings
        self._shapes = shapes_of(pieces)
        self._probes = probe_tokens(learners.vocabulary_size)
        self._pupils: dict[SequenceView, _Pupil] = {}
        self._waiting: set[SequenceView] = set()
        self._forecast_seconds = 0.0
        # A sequence starts with the balance that the last one ended on.
        self._balance = _FIRST_BALANCE
        self._credit, self._is_reading = _MOST_CREDIT, True

    def begin(self, sequence: SequenceView) -> None:
        config = sequence.draft_state.config
        # Most of its tokens are unlikely, and only worth sending once they have been priced.
        if config.schedule != "measured" and self.name not in config.spec_types:
            return
        self._attach(sequence)

    def _attach(self, sequence: SequenceView) -> None:
        """Until its key's file has been read, a sequence makes do with the head start."""
        request = sequence.request
        own = self.learners.of(request.cache_salt) if request.use_history else None
        if request.use_history and not own:
            self._waiting.add(sequence)
        else:
            self._waiting.discard(sequence)
        if learner := own or (sequence not in self._pupils and self.learners.head_start):
            # What it teaches reaches the disk, as a cached prompt does.
            teaches = bool(own) and request.cache_prompt
            since, mentions = learner.examples.total, Mentions(sequence.tokens, learner.share_of)
            self._pupils[sequence] = _Pupil(
                learner, teaches, since, mentions, balance=self._balance
            )

    def end(self, sequence: SequenceView) -> None:
        self._waiting.discard(sequence)
        if pupil := self._pupils.pop(sequence, None):
            self._balance = pupil.balance

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        return [self._draft(request, prices) for request in requests]

    def _draft(self, request: DraftRequest, prices: Prices) -> Draft:
        pupil = self._pupils.get(request.sequence)
        if pupil is None:
            return request.draft
        pupil.idle_steps += 1
        if pupil.row is None or not pupil.row.best:
            return request.draft
        pupil.cost = pupil.keeping_seconds / prices.token_seconds
        is_trial = pupil.idle_steps >= _TRIAL_STRIDE or not request.measured
        floor = prices.row_seconds * request.sequence.rows_per_token / prices.token_seconds
        growth = Growth(request, self.name, floor if request.measured else 0.0)
        price = self._forecast_seconds / prices.token_seconds if request.measured else 0.0
        if not is_trial and (pupil.balance < 0 or growth.next_node(price, hopeful=True) is None):
            return request.draft
        started, pupil.idle_steps = time.perf_counter(), 0
        sequence = request.sequence
        forecaster = Forecaster(
            pupil.learner, pupil.row, pupil.mentions, sequence.sampler, pupil.since, self._shapes
        )
        node: int | None = ROOT
        while node is not None:
            ahead, others = growth.open(node)
            forecast = forecaster.forecast(context_of(sequence.tokens, ahead), ahead, others)
            pupil.forecasts[ahead] = forecast
            growth.add(node, pupil.calibration.tempered(forecast))
            node = growth.next_node(price)
        spent = time.perf_counter() - started
        each, known = spent / len(pupil.forecasts), self._forecast_seconds
        self._forecast_seconds = known + 0.05 * (min(each, 3 * known) - known) if known else each
        pupil.cost += len(pupil.forecasts) * self._forecast_seconds / prices.token_seconds
        pupil.growth = growth
        return growth.draft

    def observe(self, sequence: SequenceView, rows: VerifiedRows, offered: Draft | None) -> None:
        if sequence in self._waiting:
            self._attach(sequence)
        pupil = self._pupils.get(sequence)
        if pupil is None:
            return
        started = time.perf_counter()
        pupil.settle(offered)
        pupil.score_forecasts(rows.committed)
        state = sequence.draft_state
        earned = (_STUDY_SHARE if state.backoff.pays else _UNPAID_STUDY_SHARE) * rows.seconds
        self._credit = min(self._credit + earned, _MOST_CREDIT)
        last = rows.last
        read: dict[int, Labels] = {}
        # An example needs the row before it too, so rows are read in spells.
        self._is_reading = self._credit > (0 if self._is_reading else _MOST_CREDIT / 2)
        reads = pupil.teaches and self._is_reading
        if reads and pupil.row:
            read = self._take_examples(pupil, sequence, rows, last)
        else:
            pupil.example = NO_PARENT
        will_forecast = not state.backoff.will_skip and (
            pupil.is_due or state.config.schedule != "measured"
        )
        pupil.row = None
        if reads or will_forecast:
            pupil.row = self._kept_row(rows, last, read, whole=will_forecast)
        spent = time.perf_counter() - started
        self._credit -= reads * spent
        pupil.keeping_seconds = 0.0 if reads else min(spent, _MOST_KEEPING)

    def _take_examples(
        self, pupil: _Pupil, sequence: SequenceView, rows: VerifiedRows, last: int
    ) -> dict[int, Labels]:
        """From accepted and rejected rows alike. Returns the labels of each."""
        draft, read = rows.draft, {}
        before = sequence.tokens[-len(rows.committed) - REPEAT : -len(rows.committed)]
        numbers: dict[int, int] = {}
        for node in range(ROOT, len(draft)):
            path = draft.path_to(node)
            if len(path) > _STUDIED_DEPTH and node != last:
                continue
            tokens = [*before, *(draft.tokens[step] for step in path)]
            if not (pupil.learner.meets_anew(tokens) and (found := self._labels(rows, node))):
                continue
            if node == ROOT:
                probed, parent = pupil.row.probed if pupil.row else None, pupil.example
            else:
                above = draft.parents[node]
                probed, parent = self._probed(rows, above), numbers.get(above, NO_PARENT)
            numbers[node] = pupil.learner.add(context_of(tokens), *found, probed, parent)
            read[node] = found
        pupil.example = numbers.get(last, NO_PARENT)
        return read

    def _labels(self, rows: VerifiedRows, node: int) -> Labels | None:
        if rows.candidates is None:
            return labels_of(rows.values[1 + node][: self.learners.vocabulary_size])
        found = labels_of(rows.values[1 + node])
        return found and (rows.candidates[1 + node][found[0]].astype(np.intp), found[1])

    def _probed(self, rows: VerifiedRows, node: int) -> Logits | None:
        is_whole = rows.candidates is None
        return read_probes(rows.values[1 + node], self._probes) if is_whole else None

    def _kept_row(
        self, rows: VerifiedRows, node: int, read: dict[int, Labels], *, whole: bool
    ) -> LastRow:
        """Unless it is to be forecast from, only what the next example needs."""
        row, probed = rows.values[1 + node], self._probed(rows, node)
        if not (whole and (found := read.get(node) or self._labels(rows, node))):
            return LastRow(_NO_LOGITS, [], probed)
        if rows.candidates is not None:
            rest = row.min() - _BELOW_CANDIDATES
            row = spread(row, rows.candidates[1 + node], self.learners.vocabulary_size).clip(rest)
        misses = [
            Miss(rows.draft.tokens[other], depth, labels[0].tolist(), labels[1].tolist())
            for other, depth in rejected_nodes(rows.draft, node)
            if (labels := read.get(other) or self._labels(rows, other))
        ]
        return LastRow(row - row[found[0][0]], found[0].tolist(), probed, misses)

    def work_while_idle(self) -> bool:
        return self.learners.work_while_idle()

    def close(self) -> None:
        self.learners.close()

    @property
    def trouble(self) -> str | None:
        return self.warnings[-1] if self.warnings else None
