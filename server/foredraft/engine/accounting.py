"""Turns a step's timings into what the planner learns and what each request is told."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.contracts.runner import RunnerLimits, Span
from foredraft.engine.turn import Turn
from foredraft.speculation.planner import Planner
from foredraft.speculation.speculator import DraftingTimes

# In seconds: feeding a trained head takes longer than this, and having none to feed does not.
_NOTICEABLE = 5e-5


@dataclass
class StepTimes:
    """Seconds, by phase. `schedule` runs from the last step's commit, so nothing goes uncounted."""

    schedule: float = 0.0
    draft: float = 0.0
    save: float = 0.0
    decode: float = 0.0
    verify: float = 0.0
    follow: float = 0.0
    commit: float = 0.0
    _since: float = field(default_factory=time.perf_counter)

    def lap(self) -> float:
        now = time.perf_counter()
        seconds, self._since = now - self._since, now
        return seconds

    @property
    def total(self) -> float:
        around = self.schedule + self.draft + self.save + self.verify + self.follow + self.commit
        return around + self.decode


class Accountant:
    def __init__(self, planner: Planner, limits: RunnerLimits) -> None:
        self._planner = planner
        self._curve = planner.curve
        self._costs = planner.costs
        self._limits = limits
        self.steps = 0
        self.outside_seconds = 0.0

    def settle(
        self,
        turns: Sequence[Turn],
        spans: Sequence[Span],
        drafting: DraftingTimes,
        times: StepTimes,
    ) -> None:
        decoding = [turn for turn in turns if turn.decoding and not turn.error]
        rows = sum(span.rows for span in spans)
        reshaped = rows != self._planner.last_rows
        self._planner.note_pass(rows, plain=not any(turn.sent for turn in turns))
        if not decoding:
            return
        if drafting or reshaped or times.follow > _NOTICEABLE:
            self._report(decoding, spans, drafting, times, reshaped)
        else:
            for turn in decoding:
                turn.sequence.tally.add_time(times.total, times.total)
        if len(spans) == sum(len(turn.spans) for turn in decoding):
            self._learn(decoding, spans, times, reshaped)
        if drafting:
            self._costs.observe("draft", times.draft / len(drafting))

    def _learn(
        self, turns: Sequence[Turn], spans: Sequence[Span], times: StepTimes, reshaped: bool
    ) -> None:
        self.steps += 1
        self.outside_seconds += times.total - times.decode
        costs = self._costs
        costs.observe("token", times.verify / sum(len(turn.committed) for turn in turns))
        branches = sum(
            (len(t.sent.leaves()) - 1) * len(t.spans) for t in turns if not t.sent.is_chain
        )
        if branches:
            # Closing a branch is timed; opening it, inside the pass, takes about as long.
            costs.observe("branch", 2 * times.commit / branches)
        if self._limits.recurrent:
            saved = sum(s.rows > max(len(s.tokens), self._limits.snapshot_rows) for s in spans)
            if saved:
                costs.observe("save", times.save / saved)
            if len({span.rows for span in spans}) > 1:
                return
        costs.observe("fixed", times.schedule)
        # A run of passes of one width teaches little, so only some of them are looked at.
        if reshaped or self.steps % 4 == 0:
            self._curve.observe(*_shape(spans), times.decode, reshaped)

    def _report(
        self,
        turns: Sequence[Turn],
        spans: Sequence[Span],
        drafting: DraftingTimes,
        times: StepTimes,
        reshaped: bool,
    ) -> None:
        """Compares the pass with the one that plain decoding would have run.

        The curve gives only ratios here, and the measured time the scale, so that the machine's
        noise cancels out.
        """
        rows, cells, row_cells = _shape(spans)
        reshaping = reshaped * self._curve.reshape_seconds
        scale = times.decode / (self._curve.seconds(rows, cells, row_cells) + reshaping)
        lanes = [span for turn in turns for span in turn.spans]
        contexts = sum(span.start for span in lanes)
        per_row = contexts / len(lanes)

        def without(fewer: int) -> float:
            lighter = self._curve.seconds(rows - fewer, cells, row_cells - fewer * per_row)
            return min(times.decode, scale * lighter)

        replayed = sum(turn.replayed_rows for turn in turns) if self._limits.recurrent else 0
        rejected = sum(turn.rejected_rows for turn in turns)
        guessed = sum(span.rows - len(span.tokens) for span in lanes)
        # Plain decoding keeps one width, so a new one counts as the cost of verifying.
        verify_waste = times.decode - without(rejected)
        rollback_waste = without(rejected) - without(rejected + replayed) + times.save
        rollback_waste += times.commit if rejected else 0.0
        emitted = sum(len(turn.committed) for turn in turns)
        around = times.schedule + times.verify / emitted * len(turns)
        this_step = without(guessed + replayed) + around + (0.0 if guessed else times.commit)
        further_step = scale * self._curve.seconds(len(lanes), contexts, contexts)
        further_step += self._costs.fixed + self._costs.token * len(turns)
        for turn in turns:
            sequence = turn.sequence
            if not sequence.session.drafters:
                sequence.tally.add_time(times.total, times.total)
                continue
            plain = this_step + (len(turn.committed) - 1) * further_step
            sequence.tally.add_time(times.total, plain)
            share = turn.rejected_rows / rejected if rejected else 1 / len(turns)
            own = dict(drafting.get(sequence.session, {}))
            if own:
                # Planning, and feeding a trained head, go to the last drafter that ran.
                drafters = sum(sum(seconds.values()) for seconds in drafting.values())
                own[next(reversed(own))] += (times.draft - drafters + times.follow) / len(drafting)
            sequence.tally.charge(
                own, turn.sent, turn.path, verify_waste * share, rollback_waste * share
            )


def _shape(spans: Sequence[Span]) -> tuple[int, int, int]:
    """The cost curve's arguments for a pass."""
    rows = cells = row_cells = 0
    for span in spans:
        rows += span.rows
        cells += span.start
        row_cells += span.rows * span.start
    return rows, cells, row_cells
