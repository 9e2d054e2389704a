"""Turns a step's timings into what the planner learns and what each request is told."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.contracts.runner import BatchEntry, RunnerLimits
from foredraft.engine.batch import Verified
from foredraft.engine.timer import StepTimes
from foredraft.kv_cache.cache import Capabilities
from foredraft.speculation.planner import Planner

# In seconds: feeding a trained head takes longer than this, and having none to feed does not.
_NOTICEABLE = 5e-5


@dataclass(frozen=True, slots=True)
class StepRecord:
    entries: Sequence[BatchEntry]
    results: Sequence[Verified]
    times: StepTimes


class StepStats:
    def __init__(self, planner: Planner, limits: RunnerLimits) -> None:
        self._planner = planner
        self._curve = planner.curve
        self._costs = planner.costs
        self._capabilities = Capabilities.of(limits)
        self._captures_graphs = limits.captures_graphs
        # Whether the last pass had another width than the one before it.
        self._reshaped = False
        # Whether the device captured the last pass as a graph, which the next ones replay.
        self._captured = False
        self.steps = 0
        self.outside_seconds = 0.0

    def note_pass(self, record: StepRecord) -> None:
        """The part that cannot wait for `settle`, since the next plan depends on it."""
        rows = sum(entry.rows for entry in record.entries)
        reshaped = rows != self._planner.last_rows
        self._captured = self._captures_graphs and self._reshaped and not reshaped
        self._reshaped = reshaped
        self._planner.note_pass(rows, plain=not any(entry.draft for entry in record.entries))

    def settle(self, record: StepRecord) -> None:
        entries, times = record.entries, record.times
        results = [r for r in record.results if r.scheduled.decoding and not r.error]
        if not results:
            return
        for result in results:
            draft, tally = result.scheduled.proposal.draft, result.sequence.draft_state.tally
            tally.count(draft, result.accepted, len(result.committed))
        drafted = sum(bool(result.scheduled.proposal.seconds) for result in results)
        if drafted or self._reshaped or times.feed > _NOTICEABLE:
            self._report(results, entries, times, drafted)
        else:
            for result in results:
                result.sequence.draft_state.tally.add_time(times.total, times.total)
        if len(entries) == sum(len(result.scheduled.entries) for result in results):
            self._learn(results, entries, times)
        if drafted:
            self._costs.observe("draft", times.draft / drafted)

    def _learn(
        self, results: Sequence[Verified], entries: Sequence[BatchEntry], times: StepTimes
    ) -> None:
        self.steps += 1
        self.outside_seconds += times.total - times.decode
        costs, can = self._costs, self._capabilities
        costs.observe("token", times.verify / sum(len(result.committed) for result in results))
        # A tree has a leaf for each node that is no parent. Its parents include ROOT.
        if branches := sum(len(e.parents) - len(set(e.parents)) for e in entries if e.parents):
            # Closing a branch is timed; opening it, inside the pass, takes about as long.
            costs.observe("branch", 2 * times.commit / branches)
        if saved := sum(e.rows > len(e.tokens) and not can.can_undo(e.rows) for e in entries):
            costs.observe("save", times.save / saved)
        if can.splits_uneven_batches and len({entry.rows for entry in entries}) > 1:
            return
        costs.observe("fixed", times.other)
        # A run of passes of one width teaches little, so only some of them are looked at.
        if self._reshaped or (self.steps % 4 == 0 and not self._captured):
            self._curve.observe(*_shape(entries), times.decode, self._reshaped, len(entries))

    def _report(
        self,
        results: Sequence[Verified],
        entries: Sequence[BatchEntry],
        times: StepTimes,
        drafted: int,
    ) -> None:
        """Compares the pass with the one that plain decoding would have run.

        The curve gives only ratios here, and the measured time the scale, so that the machine's
        noise cancels out.
        """
        rows, cells, row_cells = _shape(entries)
        reshaping = self._reshaped * self._curve.reshape_seconds
        scale = times.decode / (
            self._curve.seconds(rows, cells, row_cells, len(entries)) + reshaping
        )
        decoding = [entry for result in results for entry in result.scheduled.entries]
        contexts = sum(entry.start for entry in decoding)
        per_row = contexts / len(decoding)

        def without(fewer: int) -> float:
            lighter = self._curve.seconds(
                rows - fewer, cells, row_cells - fewer * per_row, len(entries)
            )
            return min(times.decode, scale * lighter)

        restores = self._capabilities.undoable_rows is not None
        replayed = sum(result.replayed_rows for result in results) if restores else 0
        rejected = sum(result.rejected_rows for result in results)
        draft_rows = sum(entry.rows - len(entry.tokens) for entry in decoding)
        # Plain decoding keeps one width, so a new one counts as the cost of verifying.
        verify_waste = times.decode - without(rejected)
        rollback_waste = without(rejected) - without(rejected + replayed) + times.save
        rollback_waste += times.commit if rejected else 0.0
        emitted = sum(len(result.committed) for result in results)
        around = times.other + times.verify / emitted * len(results)
        this_step = without(draft_rows + replayed) + around + (0.0 if draft_rows else times.commit)
        further_step = scale * self._curve.seconds(len(decoding), contexts, contexts, len(decoding))
        further_step += self._costs.fixed + self._costs.token * len(results)
        in_drafters = sum(sum(result.scheduled.proposal.seconds.values()) for result in results)
        for result in results:
            state, proposal = result.sequence.draft_state, result.scheduled.proposal
            if not state.drafters:
                state.tally.add_time(times.total, times.total)
                continue
            plain = this_step + (len(result.committed) - 1) * further_step
            state.tally.add_time(times.total, plain)
            share = result.rejected_rows / rejected if rejected else 1 / len(results)
            own = dict(proposal.seconds)
            if own:
                # Planning, and feeding a trained head, go to the last drafter that ran.
                own[next(reversed(own))] += (times.draft - in_drafters + times.feed) / drafted
            state.tally.charge(
                own, proposal.draft, result.accepted, verify_waste * share, rollback_waste * share
            )


def _shape(entries: Sequence[BatchEntry]) -> tuple[int, int, int]:
    """The cost curve's arguments for a pass."""
    rows = cells = row_cells = 0
    for entry in entries:
        rows += entry.rows
        cells += entry.start
        row_cells += entry.rows * entry.start
    return rows, cells, row_cells
