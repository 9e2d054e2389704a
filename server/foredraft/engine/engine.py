"""The step: draft, plan, decode, verify, commit. Plain decoding is an empty draft."""

from collections.abc import Iterable

from foredraft.contracts.errors import (
    ContextOverflowError,
    ForedraftError,
    InvalidRequestError,
    ModelFailedError,
)
from foredraft.contracts.events import Event, Failed
from foredraft.contracts.model import EngineInfo, EngineLoad
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import Logits, Span
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.engine.accounting import Accountant, StepTimes
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.scheduler import Scheduler, Work
from foredraft.engine.sequence import Sequence
from foredraft.engine.turn import Turn
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.session import RowReader
from foredraft.speculation.speculator import DraftingTimes, Speculator

# The longest that a prompt's chunk should keep other requests waiting for their next token.
_SHARED_CHUNK_SECONDS = 0.3


class Engine:
    def __init__(
        self, info: EngineInfo, memory: KvMemory, vocabulary: Vocabulary, speculator: Speculator
    ) -> None:
        self.info = info
        self.memory = memory
        self.cache = PrefixCache(memory, info.prefix_cache_bytes)
        self._vocabulary = vocabulary
        self._hidden_tokens = frozenset(vocabulary.control_tokens.values())
        self._speculator = speculator
        self._planner = speculator.planner
        self._scheduler = Scheduler(memory, self.cache, info.parallel)
        self._accountant = Accountant(self._planner, memory.limits)
        self._events: list[Event] = []
        self._times = StepTimes()

    def step(self) -> list[Event]:
        times = self._times
        work = self._scheduler.schedule(self._shared_chunk_rows())
        turns = [Turn(sequence, spans, sequence.generated > 0) for sequence, spans in work.drawing]
        times.schedule = times.lap()

        drafting = self._draft_and_plan(turns, work)
        spans = [span for turn in turns for span in turn.spans] + [span for _, span in work.chunks]
        times.draft = times.lap()

        if spans and (logits := self._decode(spans, times)) is not None:
            self._verify(turns, logits)
            times.verify = times.lap()
            self._learn(turns)
            times.draft += times.lap()

            self._commit(turns, work, spans, times)
            self._times = StepTimes()
            self._accountant.settle(turns, spans, drafting, times)
            self._hand_over(turns)

        events, self._events = self._events, []
        return events

    def _shared_chunk_rows(self) -> int:
        row_seconds = max(self._planner.curve.row_seconds(), 1e-6)
        return max(64, int(_SHARED_CHUNK_SECONDS / row_seconds))

    def _draft_and_plan(self, turns: list[Turn], work: Work) -> DraftingTimes:
        decoding = [turn for turn in turns if turn.decoding]
        sessions = [turn.sequence.session for turn in decoding]
        if not any(session.drafters for session in sessions):
            return {}
        for turn, session in zip(decoding, sessions, strict=True):
            session.slot, session.remaining = turn.spans[0].slot, turn.sequence.remaining
            session.pending = max(len(span.tokens) for span in turn.spans)
        drafting = self._speculator.draft(sessions, work.spare_rows)
        prefilling = bool(work.chunks) or len(decoding) < len(turns)
        plan = self._planner.plan(sessions, work.spare_rows, prefilling=prefilling)
        for turn, draft, padding in zip(decoding, plan.drafts, plan.padding, strict=True):
            turn.send(draft, padding)
        return drafting

    def _decode(self, spans: list[Span], times: StepTimes) -> Logits | None:
        self.memory.prepare(spans)
        times.save = times.lap()
        try:
            logits = self.memory.decode(spans)
        except ModelFailedError as error:
            for sequence in list(self._scheduler.running):
                self._fail(sequence.request, error, keep=False)
            return None
        times.decode = times.lap()
        return logits

    def _verify(self, turns: list[Turn], logits: Logits) -> None:
        first = 0
        for turn in turns:
            sequence, count = turn.sequence, turn.spans[0].output_rows
            rows, length = logits[first : first + count], len(sequence.tokens)
            negative = logits[first + count : first + 2 * count] if len(turn.spans) > 1 else None
            first += count * len(turn.spans)
            try:
                turn.path = sequence.verify(rows, negative, turn.sent)
            except ForedraftError as error:
                turn.error = error
                continue
            turn.committed = sequence.tokens[length:]

    def _learn(self, turns: list[Turn]) -> None:
        for turn in turns:
            sequence = turn.sequence
            if turn.decoding and turn.committed and sequence.session.drafters:
                sequence.tally.count(turn.sent, turn.path, len(turn.committed))
                self._speculator.learn(sequence.session, turn.sent, turn.path, turn.committed)

    def _commit(self, turns: list[Turn], work: Work, spans: list[Span], times: StepTimes) -> None:
        paths = {span.slot: turn.path for turn in turns for span in turn.spans}
        self.memory.notify(spans, paths)
        times.follow = times.lap()
        for span in spans:
            self.memory.commit(span, paths.get(span.slot, ()))
        for sequence, span in work.chunks:
            main = sequence.lanes[0]
            if span.slot == main.slot and span.start + span.rows in main.stops:
                self.memory.checkpoint(span.slot)
        times.commit = times.lap()

    def _hand_over(self, turns: list[Turn]) -> None:
        for turn in turns:
            if not turn.error:
                self._events += turn.sequence.take_events()
                if turn.sequence.reason:
                    self._retire(turn.sequence)
        for turn in turns:
            if turn.error:
                self._fail(turn.sequence.request, turn.error)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._events)

    def submit(self, request: GenerationRequest, *row_readers: RowReader) -> None:
        max_tokens = self._room_for_answer(request)
        if request.max_tokens is not None:
            max_tokens = min(max_tokens, request.max_tokens)
        sequences = [
            Sequence(
                request, choice, max_tokens, self._vocabulary, self._hidden_tokens, self._speculator
            )
            for choice in range(request.choices)
        ]
        for sequence in sequences:
            sequence.session.row_readers += row_readers
            if max_tokens > 0:
                self._scheduler.waiting.append(sequence)
            else:
                sequence.reason = "length"
                self._events += sequence.take_events()

    def _room_for_answer(self, request: GenerationRequest) -> int:
        prompts = {"prompt": request.prompt}
        if request.guidance:
            if self.memory.limits.slots < 2:
                raise InvalidRequestError(
                    "Guidance needs two sequences, and static_shapes runs one.", "guidance_scale"
                )
            prompts["negative_prompt"] = request.guidance.negative_prompt
        size = len(self._vocabulary.pieces)
        for name, tokens in prompts.items():
            if not tokens:
                raise InvalidRequestError(f"The {name} is empty.", name)
            if min(tokens) < 0 or max(tokens) >= size:
                raise InvalidRequestError(
                    f"The {name} holds a token id outside 0 to {size - 1}.", name
                )
        used = sum(len(tokens) for tokens in prompts.values())
        room = (self.info.context_size - used) // len(prompts)
        if room < 1:
            raise ContextOverflowError(used, self.info.context_size)
        return room

    def cancel(self, request_id: str) -> None:
        for sequence in self._sequences_of(request_id):
            sequence.reason = "cancelled"
            self._events += sequence.take_events()
            self._retire(sequence)

    def _fail(
        self, request: GenerationRequest, error: ForedraftError, *, keep: bool = True
    ) -> None:
        if sequences := self._sequences_of(request.id):
            self._events.append(Failed(request.id, error))
        for sequence in sequences:
            self._retire(sequence, keep=keep)

    def _sequences_of(self, request_id: str) -> list[Sequence]:
        everyone: Iterable[Sequence] = (*self._scheduler.running, *self._scheduler.waiting)
        return [sequence for sequence in everyone if sequence.request.id == request_id]

    def _retire(self, sequence: Sequence, *, keep: bool = True) -> None:
        self._scheduler.retire(sequence, keep=keep)
        if sequence.admitted_at is not None:
            for drafter in sequence.session.drafters:
                drafter.end(sequence.session)

    def load(self) -> EngineLoad:
        running = self._scheduler.running
        context = max((len(sequence.tokens) for sequence in running), default=0)
        return EngineLoad(
            running=len(running),
            waiting=len(self._scheduler.waiting),
            kv_usage=self.memory.used_cells(self.cache.running_slots) / self.memory.limits.cells,
            cached_conversations=self.cache.idle_conversations,
            cost_curve=self._planner.curve.points(context),
            steps=self._accountant.steps,
            outside_seconds=self._accountant.outside_seconds,
        )
