"""Decides which sequences run, and which of their tokens go into the next pass."""

from collections import deque

from foredraft.contracts.cost_model import CostModel
from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.events import FinishReason
from foredraft.contracts.images import ImageEncoder
from foredraft.engine.admission import Admission
from foredraft.engine.batch import PrefillChunk, ScheduledSequence, SchedulerOutput, StepResults
from foredraft.engine.entries import EntryBuilder
from foredraft.engine.output_processor import OutputProcessor
from foredraft.engine.sequence import Sequence, Status
from foredraft.engine.step_stats import StepRecord
from foredraft.engine.timer import StepTimer
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.checkpoints import next_spaced
from foredraft.kv_cache.prefix_cache import PrefixCache

# The longest that a prompt's chunk should keep other requests waiting for their next token.
_SHARED_CHUNK_SECONDS, _LEAST_SHARED_CHUNK = 0.3, 64
# The longest that any chunk should take, since cancelling and new requests wait for it.
_STEP_SECONDS, _LEAST_CHUNK = 30.0, 16

# A pass before any drafts: its two kinds of entry, its rows, and those with output.
_Filled = tuple[list[ScheduledSequence], list[PrefillChunk], int, int]


class Scheduler:
    def __init__(
        self,
        kv_cache: KvCache,
        prefix_cache: PrefixCache,
        output: OutputProcessor,
        parallel: int,
        cost_model: CostModel,
        image_encoder: ImageEncoder | None,
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        # Oldest first.
        self.running: list[Sequence] = []
        self._kv_cache = kv_cache
        self._limits = kv_cache.limits
        self._prefix_cache = prefix_cache
        self._output = output
        self._parallel = parallel
        self._cost_model = cost_model
        self._admission = Admission(kv_cache, prefix_cache, self.running)
        self._entries = EntryBuilder(kv_cache, image_encoder)
        self.timer = StepTimer()
        self.step_seconds = _STEP_SECONDS

    def add(self, choices: list[Sequence]) -> None:
        self.waiting += choices
        self._finish_if_nothing_is_wanted(choices[0])

    def schedule(self) -> SchedulerOutput:
        while self._output.broken:
            self._fail_if_broken(self._output.broken.pop())
        if self.waiting and len(self.running) < self._parallel:
            self._admit()
        while True:
            sampling, chunks, rows, outputs = self._fill()
            if self._prefix_cache.make_room(rows):
                break
            self._preempt(self.running[-1])
        limits = self._limits
        spare = min(limits.batch_rows - rows, limits.output_rows - outputs)
        self._prefix_cache.make_room(rows + spare)
        spare = min(spare, self._kv_cache.free_cells - rows)
        candidates = bool(limits.candidates) and all(map(self._takes_candidates, self.running))
        self.timer.mark()
        return SchedulerOutput(sampling, chunks, spare, candidates, self.timer)

    def _takes_candidates(self, sequence: Sequence) -> bool:
        """The answer is the same in all its steps, since each change costs llama.cpp a new plan."""
        state = sequence.draft_state
        return (
            sequence.sampler.needs_only(self._limits.candidates)
            and not (state.needs_logits or sequence.scoring_prompt)
            and (not state.drafters or state.config.draft_max < self._limits.candidate_rows)
        )

    def update(self, results: StepResults) -> None:
        """Does only what the next schedule and plan depend on. The rest waits for the flush."""
        batch, entries = results.batch, results.batch.entries
        self.timer.mark("draft")
        if self._kv_cache.consumers:
            self._kv_cache.notify(entries, results.accepted_by_slot)
            self.timer.mark("feed")
        self._commit(results)
        self.timer.mark("commit")
        times = self.timer.lap(results.output.seconds)
        self._output.add_step(StepRecord(entries, results.verified, times))
        sequences = batch.sequences
        for sequence in sequences:
            if not sequence.error:
                self._output.add(sequence)
                if sequence.finish_reason:
                    self.retire(sequence)
                else:
                    self._finish_if_nothing_is_wanted(sequence)
        for sequence in sequences:
            self._fail_if_broken(sequence)

    def _commit(self, results: StepResults) -> None:
        """Keeps what the pass computed of committed tokens, and takes back the rest."""
        for result in results.verified:
            entries = result.scheduled.entries
            for branch, entry in zip(result.sequence.branches, entries, strict=True):
                branch.num_computed_tokens = self._kv_cache.commit(entry, result.accepted)
            sequence = result.sequence
            if (
                sequence.next_checkpoint
                and sequence.num_computed_tokens >= sequence.next_checkpoint
            ):
                self._prefix_cache.checkpoint(sequence.slot, marked=False)
                sequence.next_checkpoint = next_spaced(sequence.num_computed_tokens)
        for chunk in results.batch.chunks:
            branch = next(b for b in chunk.sequence.branches if b.slot == chunk.entry.slot)
            branch.num_computed_tokens = self._kv_cache.commit(chunk.entry)
            if branch.num_computed_tokens in branch.checkpoint_positions:
                marked = branch.checkpoint_positions.pop(branch.num_computed_tokens)
                self._prefix_cache.checkpoint(branch.slot, marked=marked)

    def finish(self, request_id: str, reason: FinishReason) -> None:
        for sequence in self._sequences_of(request_id):
            sequence.finish(reason)
            self._output.add(sequence)
            self.retire(sequence)

    def fail(self, request_id: str, error: ForedraftError, *, keep: bool = True) -> None:
        self._output.fail(request_id, error)
        for sequence in self._sequences_of(request_id):
            self.retire(sequence, keep=keep)

    def fail_running(self, error: ForedraftError) -> None:
        """A pass has failed, so nothing in their slots can be trusted."""
        for sequence in list(self.running):
            self.fail(sequence.request.id, error, keep=False)

    def _fail_if_broken(self, sequence: Sequence) -> None:
        if sequence.error:
            self.fail(sequence.request.id, sequence.error)

    def _finish_if_nothing_is_wanted(self, sequence: Sequence) -> None:
        """Choices that want no tokens still wait for the first to score the prompt."""
        if not sequence.remaining and not sequence.scoring_prompt:
            self.finish(sequence.request.id, "length")

    def _sequences_of(self, request_id: str) -> list[Sequence]:
        return [s for s in (*self.running, *self.waiting) if s.request.id == request_id]

    def retire(self, sequence: Sequence, *, keep: bool = True) -> None:
        """Takes the sequence out for good. With `keep`, what it computed stays cached."""
        if sequence.status is Status.RUNNING:
            self._release(sequence, keep=keep, preempted=False)
        else:
            self.waiting.remove(sequence)
        if sequence.status is not Status.WAITING:
            sequence.draft_state.end(sequence)
        sequence.status = Status.FINISHED

    def _preempt(self, sequence: Sequence) -> None:
        """The pool is full, so the sequence goes back to the head of the queue."""
        self._release(sequence, keep=True, preempted=True)
        sequence.status = Status.PREEMPTED
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence, *, keep: bool, preempted: bool) -> None:
        self.running.remove(sequence)
        for branch in sequence.branches:
            self._prefix_cache.release(branch.slot, keep=keep, preempted=preempted)
            branch.slot, branch.num_computed_tokens = -1, 0

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if self._admission.should_wait_for_prefix(sequence):
                continue
            if len(self.running) >= self._parallel or not self._admission.fits(sequence):
                return
            if not self._admission.is_at_hand(sequence):
                return
            self.waiting.remove(sequence)
            self._admission.start(sequence)
            if sequence.reports_progress:
                self._output.add(sequence)

    def _fill(self) -> _Filled:
        """A device waits for this between two steps, so the usual case goes the shortest way."""
        sampling, rows = [], 0
        for sequence in self.running:
            if not sequence.generated or sequence.pending > 1:
                return self._fill_with_prompts()
            entries = self._entries.last_tokens(sequence)
            sampling.append(ScheduledSequence(sequence, entries, True))
            rows += len(entries)
        return sampling, [], rows, rows

    def _fill_with_prompts(self) -> _Filled:
        """Sequences that are decoding go first, and prompts share the rows that are left."""
        sampling: list[ScheduledSequence] = []
        chunks: list[PrefillChunk] = []
        spare_rows = self._limits.batch_rows
        # Each sequence that is still to come must find a row for each of its branches.
        reserved = sum(sequence.rows_per_token for sequence in self.running if sequence.generated)
        spare_outputs = self._limits.output_rows - sum(s.rows_per_token for s in self.running)
        prefill_rows = self._prefill_rows(shared=bool(reserved))
        for sequence in sorted(self.running, key=lambda sequence: not sequence.generated):
            own = sequence.rows_per_token if sequence.generated else 0
            reserved -= own
            rows = min(spare_rows - reserved, prefill_rows + own)
            if sequence.scoring_prompt:
                entries = self._entries.scoring(sequence, min(rows, spare_outputs + 1))
                spare_outputs -= sum(entry.rows - 1 for entry in entries)
                chunks += [PrefillChunk(sequence, entry) for entry in entries]
            elif entries := self._entries.last(sequence, rows):
                sampling.append(ScheduledSequence(sequence, entries, sequence.generated > 0))
            elif (whole := self._entries.indivisible_rows(sequence)) <= spare_rows - reserved:
                entries = self._entries.chunks(sequence, max(rows, whole))
                chunks += [PrefillChunk(sequence, entry) for entry in entries]
            taken = sum(len(entry.tokens) for entry in entries)
            spare_rows -= taken
            prefill_rows = max(0, prefill_rows - max(0, taken - own))
        outputs = sum(len(scheduled.entries) for scheduled in sampling)
        outputs += sum(chunk.entry.output_rows for chunk in chunks)
        return sampling, chunks, self._limits.batch_rows - spare_rows, outputs

    def _prefill_rows(self, *, shared: bool) -> int:
        if shared:
            seconds = min(_SHARED_CHUNK_SECONDS, self.step_seconds)
            row = self._cost_model.row_seconds()
            return max(_LEAST_SHARED_CHUNK, int(seconds / max(row, 1e-6)))
        context = max((sequence.num_computed_tokens for sequence in self.running), default=0)
        rows = int(self.step_seconds / max(self._cost_model.row_seconds(context), 1e-6))
        whole = self._limits.ubatch_rows or self._limits.batch_rows
        return rows - rows % whole or max(_LEAST_CHUNK, rows)
