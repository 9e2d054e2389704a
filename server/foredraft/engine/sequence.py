"""One choice of one request, from the queue to its last token."""

import time
from dataclasses import dataclass

from foredraft.contracts.events import FROM_MODEL, Delta, Event, Finished, FinishReason, Token
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT, Logits
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.engine.prediction import predicted_tokens
from foredraft.engine.text_stream import TextStream
from foredraft.sampling.sampler import Sampler
from foredraft.speculation.draft import Draft
from foredraft.speculation.speculator import Speculator
from foredraft.speculation.tally import Tally


@dataclass(eq=False)
class Lane:
    """A prompt and the output after it. Guidance gives a sequence a second lane."""

    tokens: list[int]
    prompt_length: int
    slot: int = -1
    # Lengths at which a model that cannot truncate saves its state, ascending.
    stops: tuple[int, ...] = ()


class Sequence:
    def __init__(
        self,
        request: GenerationRequest,
        choice: int,
        max_tokens: int,
        vocabulary: Vocabulary,
        hidden_tokens: frozenset[int],
        speculator: Speculator,
    ) -> None:
        self.request = request
        self.choice = choice
        self.lanes = [Lane(list(request.prompt), len(request.prompt))]
        if request.guidance:
            negative = request.guidance.negative_prompt
            self.lanes.append(Lane(list(negative), len(negative)))
        self.tokens = self.lanes[0].tokens
        self._sampler = Sampler(request, choice, vocabulary)
        self.session = speculator.session(request, self.tokens, self._sampler)
        self.tally = Tally()
        self.generated = 0
        self.cached_tokens = 0
        self.reason: FinishReason | None = None
        self.admitted_at: float | None = None
        self._submitted_at = time.perf_counter()
        self._first_token_at: float | None = None
        self._max_tokens = max_tokens
        self._vocabulary = vocabulary
        self._hidden_tokens = hidden_tokens - request.spelled_tokens
        self._stream = TextStream(request.stop)
        self._text: list[str] = []
        self._emitted: list[Token] = []

    @property
    def remaining(self) -> int:
        return self._max_tokens - self.generated

    def verify(self, rows: Logits, negative_rows: Logits | None, draft: Draft) -> list[int]:
        """Draws from the target's rows for as long as the draft had guessed each token.

        Row 0 follows the last certain token, and row 1 + n follows guess n. The draft only ever
        chooses which row is read next, so it cannot change a token. Returns the guesses that held.
        """
        path: list[int] = []
        node: int | None = ROOT
        while node is not None and not self.reason:
            negative = None if negative_rows is None else negative_rows[node + 1]
            draw = self._sampler.draw(rows[node + 1], negative)
            for read in self.session.row_readers:
                read(rows[node + 1])
            node = draft.child(node, draw.token)
            if node is not None:
                path.append(node)
            source = FROM_MODEL if node is None else draft.sources[node]
            self._emit(Token(draw.token, source, draw.logprobs))
        return path

    def _emit(self, token: Token) -> None:
        for lane in self.lanes:
            lane.tokens.append(token.id)
        self.generated += 1
        self._first_token_at = self._first_token_at or time.perf_counter()
        if token.id in self._vocabulary.end_tokens and not self.request.ignore_eos:
            self.reason = "stop"
            return
        self._emitted.append(token)
        if token.id not in self._hidden_tokens:
            self._text.append(self._stream.add(self._vocabulary.pieces[token.id]))
        if self._stream.stop:
            self.reason = "stop"
        elif not self.remaining:
            self.reason = "length"

    def take_events(self) -> list[Event]:
        if self.reason:
            self._text.append(self._stream.flush())
        events: list[Event] = []
        text = "".join(self._text)
        if text or self._emitted:
            events.append(Delta(self.request.id, self.choice, text, tuple(self._emitted)))
        self._text, self._emitted = [], []
        if self.reason:
            events.append(self._finished(self.reason))
        return events

    def _finished(self, reason: FinishReason) -> Finished:
        now = time.perf_counter()
        admitted_at = self.admitted_at or now
        first_token_at = self._first_token_at or now
        request = self.request
        predicted = predicted_tokens(request.prediction, self.tokens[len(request.prompt) :])
        return Finished(
            request_id=request.id,
            choice=self.choice,
            reason=reason,
            stop=self._stream.stop,
            prompt_tokens=len(request.prompt),
            cached_tokens=self.cached_tokens,
            completion_tokens=self.generated,
            queue_seconds=admitted_at - self._submitted_at,
            prefill_seconds=first_token_at - admitted_at,
            decode_seconds=now - first_token_at,
            speculation=self.tally.stats(),
            accepted_prediction_tokens=predicted,
            rejected_prediction_tokens=len(request.prediction) - predicted,
        )
