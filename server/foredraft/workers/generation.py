"""One request on its way through a model, as the server's event loop sees it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.events import Delta, Event, Failed, Finished
from foredraft.contracts.model import ChoiceProgress
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.workers.stats import ModelTotals, RequestCounter, RequestSummary, gravest

# Events waiting for one reader. It has no bound, so the model never waits for that reader.
Inbox = asyncio.Queue[Event]


class Generation:
    """It always ends: with a `Finished` for each choice, or with one `Failed`."""

    def __init__(
        self,
        model: str,
        request: GenerationRequest,
        inbox: Inbox,
        key: str,
        accounts: Sequence[ModelTotals],
        *,
        streamed: bool,
        on_end: Callable[[RequestSummary, Sequence[float]], None],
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
        # Whoever holds the request now says how to withdraw it.
        self.withdraw: Callable[[Generation], None] | None = None
        # How many processes it has been sent to.
        self.attempts = 0
        self._inbox = inbox
        self._counters = [RequestCounter(totals) for totals in accounts]
        self._on_end = on_end
        self._finished: list[Finished] = []
        self._arrivals: list[float] = []
        self._created = time.monotonic()
        self._held_seconds = 0.0

    @property
    def may_retry(self) -> bool:
        """No engine took it up. One retry is all, in case the request itself kills them."""
        return not self.answered.is_set() and self.withdraw is not None and self.attempts < 2

    def cancel(self) -> None:
        withdraw, self.withdraw = self.withdraw, None
        if withdraw is not None:
            withdraw(self)

    def accept(self, at: float) -> None:
        self._held_seconds = max(0.0, at - self._created)
        self.answered.set()

    def count(self, so_far: ChoiceProgress | Finished) -> None:
        for counter in self._counters:
            counter.update(so_far)

    def deliver(self, event: Event) -> None:
        if self.summary is not None:
            return
        self._inbox.put_nowait(event)
        if isinstance(event, Delta):
            for counter in self._counters:
                counter.add_tokens(event.choice, len(event.tokens))
            if self.streamed and event.choice == 0 and event.tokens:
                self._arrivals.append(time.monotonic())
            return
        if isinstance(event, Failed):
            self.error = event.error
        else:
            self._finished.append(event)
            self.count(event)
        if self.error is not None or len(self._finished) == self.request.choices:
            self._end()

    def fail(self, error: ForedraftError) -> None:
        self.deliver(Failed(self.request.id, error))

    def end_unstarted(self) -> None:
        """Cancels a request that no engine has seen."""
        waited = time.monotonic() - self._created
        for choice in range(self.request.choices):
            self.deliver(
                Finished(
                    self.request.id, choice, "cancelled", None, 0, 0, 0, waited, 0.0, 0.0,
                    SpeculationStats(),
                )
            )  # fmt: skip

    def _end(self) -> None:
        self.summary = self._summarize()
        for counter in self._counters:
            counter.update_decode_seconds(self.summary.decode_seconds)
        self.withdraw = None
        self.answered.set()
        self.ended.set()
        self._on_end(self.summary, [later - at for at, later in pairwise(self._arrivals)])

    def _summarize(self) -> RequestSummary:
        if self.error is not None:
            return RequestSummary(self.request.id, self.model, "error", time.time(), key=self.key)
        choices = self._finished
        # The first choice computes the prompt, and the others share it.
        first = min(choices, key=lambda choice: choice.choice)
        decode_start = first.queue_seconds + first.prefill_seconds
        decode_end = max(c.queue_seconds + c.prefill_seconds + c.decode_seconds for c in choices)
        return RequestSummary(
            id=self.request.id,
            model=self.model,
            outcome=gravest([choice.reason for choice in choices]),
            ended_at=time.time(),
            choices=len(choices),
            prompt_tokens=first.prompt_tokens,
            cached_tokens=first.cached_tokens,
            completion_tokens=sum(choice.completion_tokens for choice in choices),
            queue_seconds=self._held_seconds + first.queue_seconds,
            prefill_seconds=first.prefill_seconds,
            decode_seconds=max(0.0, decode_end - decode_start),
            speculation=SpeculationStats.combined(choice.speculation for choice in choices),
            accepted_prediction_tokens=sum(c.accepted_prediction_tokens for c in choices),
            rejected_prediction_tokens=sum(c.rejected_prediction_tokens for c in choices),
            key=self.key,
        )
