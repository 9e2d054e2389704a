"""Turns what sequences have done into events, after the step in which they did it."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from difflib import SequenceMatcher

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.events import Delta, Event, Failed, Finished, FinishReason, PrefillProgress
from foredraft.engine.sequence import Sequence, request_error
from foredraft.engine.step_stats import StepRecord, StepStats

# How long an engine with nothing else to do waits for a diff, before it looks for new commands.
_IDLE_WAIT_SECONDS = 0.01
# A run of common tokens shorter than this is a coincidence, unless it is the whole prediction.
_SHORTEST_RUN = 3


class OutputProcessor:
    def __init__(self, step_stats: StepStats) -> None:
        self.step_stats = step_stats
        # Where `flush` sends events. None: they wait for `take`.
        self.sink: Callable[[list[Event]], None] | None = None
        self._events: list[Event] = []
        self._last_step: StepRecord | None = None
        # Those with news, in order.
        self._sequences: dict[Sequence, None] = {}
        self._failures: dict[str, Event] = {}
        # Those whose news could not be made. The scheduler ends them once no pass is under way.
        self.broken: list[Sequence] = []
        # Comparing a long output with its prediction takes seconds.
        self._differ = ThreadPoolExecutor(1, "prediction")
        self._diffs: list[Future[Finished]] = []

    def __bool__(self) -> bool:
        return bool(self._sequences or self._failures or self.broken or self._diffs)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence] = None

    def add_step(self, record: StepRecord) -> None:
        self._last_step = record

    def fail(self, request_id: str, error: ForedraftError) -> None:
        self._failures.setdefault(request_id, Failed(request_id, error))

    def flush(self, *, idle: bool = False) -> None:
        if self._last_step:
            self.step_stats.settle(self._last_step)
            self._last_step = None
        events = self._make_events(idle=idle)
        if events and self.sink:
            self.sink(events)
        else:
            self._events += events

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _make_events(self, *, idle: bool) -> list[Event]:
        events: list[Event] = []
        for sequence in self._sequences:
            try:
                events += self._news(sequence)
            except Exception as error:
                if sequence.request.id not in self._failures:
                    sequence.error = request_error(error)
                    self.broken.append(sequence)
        events += self._failures.values()
        self._sequences, self._failures = {}, {}
        if self._diffs:
            timeout = _IDLE_WAIT_SECONDS if idle and not events else 0
            done, _ = wait(self._diffs, timeout, FIRST_COMPLETED)
            events += [diff.result() for diff in self._diffs if diff in done]
            self._diffs = [diff for diff in self._diffs if diff not in done]
        return events

    def _news(self, sequence: Sequence) -> Iterator[Event]:
        request, reason = sequence.request, sequence.finish_reason
        yield from _prompt_news(sequence)
        text, tokens = sequence.detokenizer.take(last=reason is not None)
        if text or tokens:
            yield Delta(request.id, sequence.choice, text, tokens)
        if reason and request.prediction:
            finished = _finished(sequence, reason)
            self._diffs.append(self._differ.submit(_with_prediction, finished, sequence))
        elif reason:
            yield _finished(sequence, reason)


def _prompt_news(sequence: Sequence) -> Iterator[Delta]:
    request = sequence.request
    if sequence.reports_progress and sequence.has_started:
        total, seconds = sequence.prompt_length, sequence.prefill_seconds
        done = (
            total
            if sequence.generated
            else max(sequence.num_computed_tokens, sequence.cached_tokens)
        )
        sequence.reports_progress = not sequence.generated
        if done != sequence.reported_progress:
            sequence.reported_progress = done
            progress = PrefillProgress(total, sequence.cached_tokens, done, seconds)
            yield Delta(request.id, 0, "", (), progress)
    if sequence.prompt_logprobs is not None and not sequence.scoring_prompt:
        logprobs, sequence.prompt_logprobs = tuple(sequence.prompt_logprobs), None
        yield Delta(request.id, 0, "", (), prompt_logprobs=logprobs)


def _finished(sequence: Sequence, reason: FinishReason) -> Finished:
    stop = sequence.detokenizer.stop
    return Finished(sequence.request.id, sequence.choice, reason, stop, **vars(sequence.stats()))


def predicted_tokens(prediction: tuple[int, ...], output: list[int]) -> int:
    """How many of the prediction's tokens appear in the output, in order."""
    shortest = min(_SHORTEST_RUN, len(prediction))
    blocks = SequenceMatcher(None, prediction, output).get_matching_blocks()
    return sum(block.size for block in blocks if block.size >= shortest)


def _with_prediction(finished: Finished, sequence: Sequence) -> Finished:
    prediction = sequence.request.prediction
    found = predicted_tokens(prediction, sequence.tokens[sequence.prompt_length :])
    return replace(
        finished,
        accepted_prediction_tokens=found,
        rejected_prediction_tokens=len(prediction) - found,
    )
