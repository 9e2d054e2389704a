"""Hands a step's timings to the cost model, and tells each request what speculation did for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.contracts.cost_model import BatchShape, CostModel
from foredraft.contracts.runner import BatchEntry, RunnerLimits
from foredraft.engine.batch import Verified
from foredraft.engine.timer import StepTimes
from foredraft.kv_cache.cache import Capabilities

# In seconds: feeding a trained head takes longer than this, and having none to feed does not.
_NOTICEABLE = 5e-5


@dataclass(frozen=True, slots=True)
class StepRecord:
    entries: Sequence[BatchEntry]
    results: Sequence[Verified]
    times: StepTimes


class StepStats:
    def __init__(self, cost_model: CostModel, limits: RunnerLimits) -> None:
        self._cost_model = cost_model
        self._capabilities = Capabilities.of(limits)
        # The last pass's width, and how many passes before it had the same.
        self._rows = self._repeats = 0
        self.steps = 0
        self.outside_seconds = 0.0

    def settle(self, record: StepRecord) -> None:
        entries, times = record.entries, record.times
        shape = BatchShape.of(entries, recurrent=self._capabilities.splits_uneven_batches)
        self._rows, self._repeats = shape.rows, (self._repeats + 1) * (shape.rows == self._rows)
        shape = shape._replace(reshapes=not self._repeats)
        results = [r for r in record.results if r.scheduled.decoding and not r.error]
        if results:
            self._report(results, shape, times)
        # A run of narrow passes of one width teaches little, and in its second a device that
        # replays graphs is busy capturing one.
        if self._repeats % 4 == 0 or shape.prompt_rows:
            self._cost_model.observe(shape, times.decode)
        if len(entries) == sum(len(result.scheduled.entries) for result in results):
            self.steps += 1
            self.outside_seconds += times.total - times.decode
            self._observe_beside_pass(results, entries, times)

    def _observe_beside_pass(
        self, results: Sequence[Verified], entries: Sequence[BatchEntry], times: StepTimes
    ) -> None:
        costs, can = self._cost_model, self._capabilities
        costs.step.observe_seconds(times.other)
        costs.token.observe_seconds(times.verify / sum(len(r.committed) for r in results))
        # A tree has a leaf for each node that is no parent. Its parents include ROOT.
        if branches := sum(len(e.parents) - len(set(e.parents)) for e in entries if e.parents):
            # Closing a branch is timed; opening it, inside the pass, takes about as long.
            costs.branch.observe_seconds(2 * times.commit / branches)
        if saved := sum(e.rows > len(e.tokens) and not can.can_undo(e.rows) for e in entries):
            costs.state.observe_seconds(times.save / saved)

    def _report(self, results: Sequence[Verified], shape: BatchShape, times: StepTimes) -> None:
        """Compares the pass with the one that plain decoding would have run.

        The cost model gives only ratios here, and the measured time the scale, so that the
        machine's noise cancels out.
        """
        drafted = sum(bool(result.scheduled.proposal.seconds) for result in results)
        if not (drafted or shape.reshapes or times.feed > _NOTICEABLE):
            for result in results:
                result.sequence.draft_state.counters.add_time(times.total, times.total)
            return
        costs, shape = self._cost_model, shape._replace(passes=())
        scale = times.decode / costs.seconds(shape)
        decoding = [entry for result in results for entry in result.scheduled.entries]
        contexts = sum(entry.start for entry in decoding)

        def without(fewer: int) -> float:
            row_cells = shape.row_cells - fewer * contexts / len(decoding)
            lighter = shape._replace(rows=shape.rows - fewer, row_cells=row_cells, reshapes=0)
            return min(times.decode, scale * costs.seconds(lighter))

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
        further_step = scale * costs.seconds(
            BatchShape(len(decoding), len(decoding), contexts, contexts)
        )
        further_step += costs.step.mean() + costs.token.mean() * len(results)
        in_drafters = sum(sum(result.scheduled.proposal.seconds.values()) for result in results)
        for result in results:
            state, proposal = result.sequence.draft_state, result.scheduled.proposal
            if not (state.drafters or proposal.draft):
                state.counters.add_time(times.total, times.total)
                continue
            plain = this_step + (len(result.committed) - 1) * further_step
            state.counters.count(proposal.draft, result.accepted, len(result.committed))
            state.counters.add_time(times.total, plain)
            share = result.rejected_rows / rejected if rejected else 1 / len(results)
            own = dict(proposal.seconds)
            if own:
                # Planning, and feeding a trained head, go to the drafter that took longest.
                own[max(own, key=own.__getitem__)] += (
                    times.draft - in_drafters + times.feed
                ) / drafted
            state.counters.charge(
                own, proposal.draft, result.accepted, verify_waste * share, rollback_waste * share
            )
