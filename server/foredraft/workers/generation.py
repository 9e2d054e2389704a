"""One request on its way through a model, as the server's event loop sees it."""

import asyncio
import time
from dataclasses import replace

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.events import ChoiceProgress, Delta, Event, Failed, Finished, RequestStats
from foredraft.contracts.requests import GenerationRequest
from foredraft.workers.stats import Activity, Outcome, RequestSummary, gravest

# Events waiting for one reader. It has no bound, so the model never waits for that reader.
OutputQueue = asyncio.Queue[Event]


class Generation:
    """It always ends: with a `Finished` for each choice, or with one `Failed`.

    `arrived` is by the monotonic clock. All the time until the engine has it counts as queueing.
    """

    def __init__(
        self,
        model: str,
        request: GenerationRequest,
        outputs: OutputQueue,
        key: str,
        activity: Activity,
        *,
        streamed: bool,
        arrived: float,
    ) -> None:
        self.model = model
        self.request = request
        self.key = key
        self.streamed = streamed
        # Set once the engine has queued the request, or the request has ended.
        self.answered = asyncio.Event()
        self.ended = asyncio.Event()
        self.summary: RequestSummary | None = None
        self.error: ForedraftError | None = None
        self.aborted = False
        # How many processes it has been sent to.
        self.attempts = 0
        # When each streamed delta of the first choice came, by the monotonic clock.
        self.deltas_at: list[float] = []
        self._outputs = outputs
        self._activity = activity
        self._choices: dict[int, ChoiceProgress] = {}
        self._outcomes: list[Outcome] = []
        self._arrived = arrived
        self._held_seconds = 0.0

    @property
    def may_retry(self) -> bool:
        """No engine took it up. One retry is all, in case the request itself kills them."""
        return not (self.answered.is_set() or self.aborted) and self.attempts < 2

    @property
    def stats(self) -> RequestStats:
        if not self._choices:
            return RequestStats()
        choices = list(self._choices.values())
        # The first choice computes the prompt, and the others share it.
        first = self._choices[min(self._choices)]
        end = max(each.first_token_seconds + each.decode_seconds for each in choices)
        return replace(
            RequestStats.total(choices),
            prompt_tokens=first.prompt_tokens,
            cached_by_tier=first.cached_by_tier,
            queue_seconds=self._held_seconds + first.queue_seconds,
            prefill_seconds=first.prefill_seconds,
            decode_seconds=max(0.0, end - first.first_token_seconds),
        )

    def accept(self, at: float) -> None:
        self._held_seconds = max(0.0, at - self._arrived)
        self.answered.set()

    def update(self, so_far: ChoiceProgress) -> None:
        before = self._choices.get(so_far.choice, so_far)
        if self.summary is not None or (isinstance(before, Finished) and before is not so_far):
            return
        # A preempted choice loses its prompt's cells, but no total may go down.
        prompt_tokens = max(so_far.prompt_tokens, before.prompt_tokens)
        self._choices[so_far.choice] = replace(so_far, prompt_tokens=prompt_tokens)
        self._activity.record_progress(self.model, self.key, self.request.id, self.stats)

    def deliver(self, event: Event) -> None:
        if self.summary is not None:
            return
        self._outputs.put_nowait(event)
        if isinstance(event, Delta):
            if self.streamed and event.choice == 0 and event.tokens:
                self.deltas_at.append(time.monotonic())
        elif isinstance(event, Failed):
            self.error = event.error
            self._end("error")
        else:
            self.update(event)
            self._outcomes.append(event.reason)
            if len(self._outcomes) == self.request.choices:
                self._end(gravest(self._outcomes))

    def fail(self, error: ForedraftError) -> None:
        self.deliver(Failed(self.request.id, error))

    def end_unstarted(self) -> None:
        """Cancels a request that no engine has seen."""
        self.accept(time.monotonic())
        for choice in range(self.request.choices):
            self.deliver(Finished(self.request.id, choice, "cancelled"))

    def _end(self, outcome: Outcome) -> None:
        self.summary = RequestSummary(
            self.request.id, self.model, outcome, time.time(), self.key, **vars(self.stats)
        )
        self.answered.set()
        self.ended.set()
        self._activity.record(self.summary)
