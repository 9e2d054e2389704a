"""What every dialect shares on the way out: the engine's events as the parts of a reply."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from foredraft.api.http.call import Call
from foredraft.chat.conversation import Message
from foredraft.chat.prompter import Prompt
from foredraft.chat.reply import ContentText, ReasoningText, ReplyPart, assemble
from foredraft.contracts.errors import RequestCancelledError
from foredraft.contracts.events import Delta, Failed, Logprobs, PrefillProgress, RequestStats, Token
from foredraft.workers.generation import Generation, OutputQueue
from foredraft.workers.open_model import OpenModel

Finish = Literal["stop", "length", "tool_calls"]


class ReplyStep(NamedTuple):
    """What one choice gained. The parts lag the tokens while the parser holds text back."""

    choice: int
    parts: list[ReplyPart]
    tokens: tuple[Token, ...] = ()
    # Set on a choice's last step, with the request's stop string if one ended it.
    finish: Finish | None = None
    stop: str | None = None
    # Only where they were asked for, in steps of their own before the first token.
    progress: PrefillProgress | None = None
    prompt_logprobs: tuple[Logprobs, ...] | None = None

    @property
    def content(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, ContentText)])


@dataclass(frozen=True)
class WholeChoice:
    message: Message
    tokens: tuple[Token, ...]
    finish: Finish


class Reply:
    """Iterate over it once, or `collect` it. Either raises if the model fails meanwhile.

    With several prompts, the choices are numbered through them in order.
    """

    def __init__(
        self,
        call: Call,
        model: OpenModel,
        prompts: Sequence[Prompt],
        generations: Sequence[Generation],
        outputs: OutputQueue,
    ) -> None:
        self.id = call.id
        self._call = call
        self.model = model.name
        self.created = int(time.time())
        self.pieces = model.vocabulary.pieces
        self.end_tokens = model.vocabulary.end_tokens
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        each = generations[0].request.choices
        self.max_tokens = generations[0].request.max_tokens
        # By choice.
        self.prompts = [prompt for prompt in prompts for _ in range(each)]
        self._parsers = [prompt.new_parser() for prompt in self.prompts]
        self._tokens: list[list[Token]] = [[] for _ in self.prompts]
        self._parts: list[list[ReplyPart]] = [[] for _ in self.prompts]
        self._first_choice = {g.request.id: index * each for index, g in enumerate(generations)}
        self._generations = generations
        self._outputs = outputs
        self._call_counts = call.pool.activity.totals_of(model.name).tool_calls
        self.choices = self.unfinished = len(self.prompts)

    @property
    def stats(self) -> RequestStats:
        """Usage, timings and speculation. Ready with the last step, when `unfinished` is 0."""
        return RequestStats.side_by_side([each.stats for each in self._generations])

    @property
    def reasoning_tokens(self) -> int:
        """The tokens up to the end of each choice's reasoning, however the steps fell."""
        count = 0
        for parts, tokens in zip(self._parts, self._tokens, strict=True):
            if reasoning := "".join(p.text for p in parts if isinstance(p, ReasoningText)).encode():
                pieces = [self.pieces[token.id] for token in tokens]
                end = max(b"".join(pieces).find(reasoning), 0) + len(reasoning)
                count += min(bisect_left(list(accumulate(map(len, pieces))), end) + 1, len(pieces))
        return count

    def message(self, choice: int) -> Message:
        """As far as it has been read."""
        return assemble(self._parts[choice])

    def __aiter__(self) -> "Reply":
        return self

    async def __anext__(self) -> ReplyStep:
        if not self.unfinished:
            raise StopAsyncIteration
        event = await self._outputs.get()
        if isinstance(event, Failed):
            raise event.error
        choice = self._first_choice[event.request_id] + event.choice
        parser = self._parsers[choice]
        if isinstance(event, Delta):
            parts = parser.feed(event.text)
            self._parts[choice] += parts
            self._tokens[choice] += event.tokens
            return ReplyStep(
                choice, parts, event.tokens, None, None, event.progress, event.prompt_logprobs
            )
        if event.reason == "cancelled":
            raise RequestCancelledError("The request was cancelled.")
        self.unfinished -= 1
        stop = None if event.stop in self.prompts[choice].stop else event.stop
        parts = parser.finish(is_cut=event.reason == "length" or stop is not None)
        self._parts[choice] += parts
        self._call_counts.update(parser.outcomes)
        ends_with_calls = bool(parser.outcomes) and event.reason == "stop"
        finish: Finish = "tool_calls" if ends_with_calls else event.reason
        return ReplyStep(choice, parts, (), finish, stop)

    async def abort(self) -> None:
        """Ends what is still being written, and waits for its counts."""
        self._call.cancel()
        await asyncio.gather(*(generation.ended.wait() for generation in self._generations))

    async def collect(self) -> list[WholeChoice]:
        whole: dict[int, WholeChoice] = {}
        async for step in self:
            if step.finish is not None:
                message, tokens = self.message(step.choice), self._tokens[step.choice]
                whole[step.choice] = WholeChoice(message, tuple(tokens), step.finish)
        return [whole[choice] for choice in range(self.choices)]
