"""Decides which sequences run, and which of their tokens go into the next pass."""

import math
import time

from foredraft.contracts.cost_model import CostModel
from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.events import FinishReason
from foredraft.contracts.images import ImageEncoder
from foredraft.engine.admission import Admission
from foredraft.engine.batch import SchedulerOutput, StepResults
from foredraft.engine.batch_builder import BatchBuilder
from foredraft.engine.output_processor import OutputProcessor
from foredraft.engine.request_queue import RequestQueue
from foredraft.engine.sequence import Sequence, Status
from foredraft.engine.step_stats import StepRecord
from foredraft.engine.timer import StepTimer
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.checkpoints import next_spaced
from foredraft.kv_cache.prefix_cache import PrefixCache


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
        # Oldest first.
        self.running: list[Sequence] = []
        self.waiting = RequestQueue(self.running, prefix_cache, cost_model)
        self._kv_cache = kv_cache
        self._limits = kv_cache.limits
        self._prefix_cache = prefix_cache
        self._output = output
        self._parallel = parallel
        self._admission = Admission(kv_cache, prefix_cache, self.running, cost_model)
        self._cost_model = cost_model
        self.builder = BatchBuilder(kv_cache, self.running, cost_model, image_encoder)
        self.timer = StepTimer()
        self._step_began = 0.0
        # False while every slot is taken, and no waiting sequence has a claim to one.
        self._may_admit = True

    def add(self, choices: list[Sequence]) -> None:
        for sequence in choices:
            self.waiting.add(sequence)
        self._may_admit = True
        self._finish_if_nothing_is_wanted(choices[0])

    def schedule(self) -> SchedulerOutput:
        while self._output.broken:
            self._fail_if_broken(self._output.broken.pop())
        self._step_began = time.perf_counter()
        while self.waiting and self._may_admit and self._admit_one():
            pass
        while True:
            sampling, chunks, rows, outputs = self.builder.fill()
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
        sequences, now = batch.sequences, time.perf_counter()
        for sequence in sequences:
            first_token_at = sequence.first_token_at or now
            sequence.prefill_seconds += max(0.0, first_token_at - self._step_began)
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
            elif chunk.sequence.next_checkpoint and self._cost_model.uploads(chunk.entry.rows):
                # In place of those that would each have cost another upload.
                self._prefix_cache.checkpoint(branch.slot, marked=False)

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
        if sequence.has_started:
            sequence.draft_state.end(sequence)
        sequence.status = Status.FINISHED

    def _preempt(self, sequence: Sequence) -> None:
        """The sequence goes back to the queue, and what it computed to the prefix cache."""
        sequence.expected_cached = sequence.num_computed_tokens
        self._release(sequence, keep=True, preempted=True)
        sequence.status = Status.PREEMPTED
        self.waiting.add(sequence)

    def _release(self, sequence: Sequence, *, keep: bool, preempted: bool) -> None:
        self.running.remove(sequence)
        self._may_admit = True
        for branch in sequence.branches:
            self._prefix_cache.release(branch.slot, keep=keep, preempted=preempted)
            branch.slot, branch.num_computed_tokens = -1, 0

    def _admit_one(self) -> bool:
        admission, is_full = self._admission, len(self.running) >= self._parallel
        self._may_admit = False
        for sequence in self.waiting.in_order():
            victim = self.waiting.victim_for(sequence) if is_full else None
            if is_full and not victim:
                continue
            self._may_admit = True
            if admission.should_wait_for_prefix(sequence) or self._would_only_wait(sequence):
                continue
            others = [other for other in self.running if other is not victim]
            # Those behind it stay there, or they would take the room that it is waiting for.
            if not (admission.fits(sequence, others) and admission.is_at_hand(sequence)):
                return False
            self.waiting.take(sequence)
            if victim:
                self._preempt(victim)
            admission.start(sequence)
            if sequence.reports_progress:
                self._output.add(sequence)
            return True
        return False

    def _would_only_wait(self, sequence: Sequence) -> bool:
        """Behind shorter prompts it would get no rows, and keep a slot from a short newcomer."""
        prompts = [other for other in self.running if other.prefill_tokens]
        if not prompts or self.waiting.deadline(sequence) < self._step_began:
            return False
        rank = math.log2(self.waiting.uncached_tokens(sequence))
        ahead = sum(other.pending for other in prompts if other.prefill_rank <= rank)
        return ahead >= self._limits.batch_rows
