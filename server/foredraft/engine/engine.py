"""The step: schedule, draft, decode, verify, commit. Plain decoding is an empty draft."""

from collections.abc import Callable
from dataclasses import replace

from foredraft.contracts.errors import ForedraftError, ModelFailedError
from foredraft.contracts.events import Event, FinishReason
from foredraft.contracts.model import ChoiceProgress, EngineInfo, EngineLoad
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import PassOutput
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.engine.accounting import Accountant, StepRecord
from foredraft.engine.batch import SchedulerOutput, Verified, accepted_by_slot
from foredraft.engine.equipment import Equipment
from foredraft.engine.input_processor import InputProcessor
from foredraft.engine.output_processor import OutputProcessor
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.sequence import RequestFailedError, Sequence
from foredraft.engine.timing import StepTimer
from foredraft.engine.verification import verify
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.prefix_cache import PrefixCache
from foredraft.speculation.drafter import RowReader
from foredraft.speculation.speculator import Speculator


class Engine:
    def __init__(
        self,
        info: EngineInfo,
        kv_cache: KvCache,
        vocabulary: Vocabulary,
        speculator: Speculator,
        equipment: Equipment | None = None,
    ) -> None:
        equipment = equipment or Equipment()
        self.info = info
        self.kv_cache = kv_cache
        self.speculator = speculator
        self._curve = speculator.planner.curve
        self.prefix_cache = PrefixCache(
            kv_cache,
            info.prefix_cache_bytes,
            self._curve.row_seconds,
            equipment.layout,
            equipment.disk,
        )
        self._troubles: list[str] = []
        self._input = InputProcessor(
            info.context_size, kv_cache.limits, vocabulary, speculator, equipment
        )
        self._scheduler = Scheduler(
            kv_cache, self.prefix_cache, info.parallel, self._curve, equipment.image_encoder
        )
        self._accountant = Accountant(speculator.planner, kv_cache.limits)
        self._prepared: dict[str, list[Sequence]] = {}
        # What the last step left for this one to finish, and where its events then go.
        self._previous: StepRecord | None = None
        self._output = OutputProcessor()
        self._events: list[Event] = []
        self._sink: Callable[[list[Event]], None] = self._events.extend

        self.timer = StepTimer()
        self._propose = self.timer.timed("draft", self._with_drafts)
        self._save_states = self.timer.timed("save", kv_cache.prepare)
        self._verify = self.timer.timed("verify", verify)
        self._learn = self.timer.timed("draft", self._score_drafts)
        self._feed_heads = self.timer.timed("feed", kv_cache.notify)
        self._update = self.timer.timed("commit", self._scheduler.update)

    def step(self) -> list[Event]:
        """Returns the events of the step before, unless `stream_to` has taken them."""
        try:
            batch = self._scheduler.schedule()
            if batch.sampling or batch.chunks:
                self._run(batch)
            else:
                self._finish_previous_step(idle=True)
        except RequestFailedError as failure:
            self._fail(failure.request_id, failure.error)
        except ModelFailedError as error:
            for sequence in list(self._scheduler.running):
                self._fail(sequence.request.id, error, keep=False)
        while self._output.broken:
            self._fail_for(self._output.broken.pop())
        events = self._events.copy()
        self._events.clear()
        return events

    def _run(self, batch: SchedulerOutput) -> None:
        batch = self._propose(batch)
        entries = batch.entries
        self._save_states(entries)
        pending = self.kv_cache.submit(entries, candidates=batch.candidates)
        self._finish_previous_step()
        output = pending.wait()
        results = self._verify(batch, output)
        self._learn(results, output)
        if self.kv_cache.consumers:
            self._feed_heads(entries, accepted_by_slot(results))
        self._update(batch, results)
        self._hand_over(batch, StepRecord(entries, results, self.timer.lap(output.seconds)))

    def _with_drafts(self, batch: SchedulerOutput) -> SchedulerOutput:
        decoding = batch.decoding
        if not any(sequence.draft_state.drafters for sequence in decoding):
            return batch
        return batch.with_proposals(
            self.speculator.propose(decoding, batch.spare_rows, prefilling=batch.prefilling)
        )

    def _score_drafts(self, results: list[Verified], output: PassOutput) -> None:
        for result in results:
            if result.sequence.draft_state.drafters and not result.error:
                proposal = result.scheduled.proposal
                self.speculator.learn(result.sequence, proposal, result.accepted, result.committed)
                self.speculator.study(result.sequence, proposal, result.rows_in(output))

    def _hand_over(self, batch: SchedulerOutput, record: StepRecord) -> None:
        """Does only what the next step's schedule and plan depend on."""
        self._previous = record
        self._accountant.note_pass(record)
        if batch.chunks:
            self._scheduler.note_prefill(sum(e.rows for e in record.entries), record.times.decode)
        sequences = batch.sequences
        for sequence in sequences:
            if sequence.error:
                continue
            self._output.add(sequence)
            if sequence.finish_reason:
                self._scheduler.retire(sequence)
            elif not sequence.remaining and not sequence.scoring_prompt:
                self._finish(sequence.request.id, "length")
        for sequence in sequences:
            self._fail_for(sequence)

    def _finish_previous_step(self, *, idle: bool = False) -> None:
        """Text, events and statistics. The device is at work meanwhile."""
        if self._previous:
            self._accountant.settle(self._previous)
            self._previous = None
        self._output.announce(self._scheduler.running)
        if events := self._output.take(idle=idle):
            self._sink(events)
        for sequence in self._scheduler.running:
            sequence.sampler.prepare()

    def stream_to(self, sink: Callable[[list[Event]], None]) -> None:
        self._sink = sink

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._output)

    def needs_preparing(self, request: GenerationRequest) -> bool:
        return self._input.is_slow(request)

    def prepare(self, request: GenerationRequest) -> None:
        self._prepared[request.id] = self._input.sequences(request)

    def submit(self, request: GenerationRequest, *row_readers: RowReader) -> None:
        sequences = self._prepared.pop(request.id, None) or self._input.sequences(request)
        for sequence in sequences:
            sequence.draft_state.row_readers += row_readers
        self._scheduler.waiting += sequences
        # Choices that want no tokens still wait for the prompt's logprobs, which the first gets.
        if not sequences[0].remaining and not sequences[0].scoring_prompt:
            self._finish(request.id, "length")

    def cancel(self, request_id: str) -> None:
        self._finish(request_id, "cancelled")

    def _finish(self, request_id: str, reason: FinishReason) -> None:
        for sequence in self._scheduler.sequences_of(request_id):
            sequence.finish(reason)
            self._output.add(sequence)
            self._scheduler.retire(sequence)

    def _fail(self, request_id: str, error: ForedraftError, *, keep: bool = True) -> None:
        self._output.fail(request_id, error)
        for sequence in self._scheduler.sequences_of(request_id):
            self._scheduler.retire(sequence, keep=keep)

    def _fail_for(self, sequence: Sequence) -> None:
        if sequence.error:
            self._fail(sequence.request.id, sequence.error)

    def limit_step_seconds(self, seconds: float) -> None:
        self._scheduler.step_seconds = min(seconds, self._scheduler.step_seconds)

    def work_while_idle(self) -> bool:
        return self.prefix_cache.save_some() or any(
            drafter.work_while_idle() for drafter in self.speculator.learning
        )

    def close(self) -> None:
        for sequence in list(self._scheduler.running):
            self._scheduler.retire(sequence)
        self.prefix_cache.close()
        for drafter in self.speculator.learning:
            drafter.close()

    def _note_troubles(self) -> None:
        troubles = [part.trouble for part in self.speculator.learning if part.trouble]
        troubles += self.prefix_cache.warnings
        if troubles != self._troubles:
            notes = [note for note in self.info.degraded if note not in self._troubles]
            self.info, self._troubles = replace(self.info, degraded=(*notes, *troubles)), troubles

    def stats(self) -> EngineLoad:
        self._note_troubles()
        running = self._scheduler.running
        context = max((len(sequence.tokens) for sequence in running), default=0)
        used_cells = self.kv_cache.used_cells(self.prefix_cache.running_slots)
        return EngineLoad(
            running=len(running),
            waiting=len(self._scheduler.waiting),
            kv_usage=used_cells / self.kv_cache.limits.cells,
            cached_conversations=self.prefix_cache.idle_conversations,
            cost_curve=self._curve.points(context),
            steps=self._accountant.steps,
            outside_seconds=self._accountant.outside_seconds,
            progress=tuple(map(_progress, running)),
        )

    # The name that `ModelEngine` gives it.
    load = stats


def _progress(sequence: Sequence) -> ChoiceProgress:
    return ChoiceProgress(
        sequence.request.id,
        sequence.choice,
        min(sequence.num_computed_tokens, sequence.prompt_length),
        sequence.cached_tokens,
        sequence.cache_tier,
        sequence.generated,
        sequence.draft_state.tally.stats(),
    )
