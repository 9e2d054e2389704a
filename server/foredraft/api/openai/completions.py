"""POST /v1/completions."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import cast

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from foredraft.api.http.sse import EventStream
from foredraft.api.openai import response
from foredraft.api.openai.logprobs import LogprobsFormatter
from foredraft.api.openai.options import OpenAIFields
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import EngineClient, ReplyOptions
from foredraft.api.serving.fields import Items, Json
from foredraft.api.serving.raw_prompts import RawPrompt, RawTokenizer
from foredraft.api.serving.reply import Reply, ReplyStep
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.events import Logprobs, Token
from foredraft.workers.open_model import OpenModel

router = APIRouter(tags=["OpenAI"])

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIFields):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    max_tokens: int | None = Field(
        None, ge=-1, description="Absent: the recipe's, or 16. Null or -1: no limit."
    )
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool | None = Field(None, description="With `logprobs`, the prompt is scored too.")
    suffix: str | None = Field(None, description="The reply fills in between `prompt` and this.")
    add_special_tokens: bool | None = Field(None, description="False adds no start token.")
    best_of: int | None = Field(None, description="Refused unless it equals `n`.")

    def prompts(self) -> Sequence[RawPrompt]:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequestError("'best_of' is not supported. Use 'n'.", "best_of")
        if self.suffix and self.echo:
            raise InvalidRequestError("'echo' cannot go with 'suffix'.", "echo")
        given = self.prompt
        if isinstance(given, str) or not given or isinstance(given[0], int):
            return [cast(RawPrompt, given)]
        limits.check(len(given), limits.PROMPTS, "prompts", "prompt")
        limits.check(len(given) * (self.n or 1), limits.CHOICES, "choices over all prompts", "n")
        return cast(Sequence[RawPrompt], given)

    def reply_options(self, model: OpenModel) -> ReplyOptions:
        max_tokens = self.max_tokens
        if "max_tokens" not in self.model_fields_set:
            max_tokens = model.recipe.sampling.max_tokens or _DEFAULT_MAX_TOKENS
        options = self.options(-1 if max_tokens is None else max_tokens, self.logprobs)
        return dataclasses.replace(options, prompt_logprobs=self.logprobs if self.echo else None)


@router.post("/v1/completions")
async def create_completion(request: Request, body: CompletionRequest) -> Response:
    raw, grammar = body.prompts(), body.constraint()
    client = await EngineClient.open_to_generate(request, body.model)
    tokenizer = RawTokenizer(client)
    tokens = await client.run(tokenize_prompts, tokenizer, body)
    prompts = await client.run(tokenizer.to_generate, body, tokens, grammar)
    reply = await client.generate(body, body.reply_options(client.model), prompts)
    if body.truncate_prompt_tokens:
        raw = [prompt.tokens for prompt in reply.prompts[:: body.n or 1]]
    choices = _Choices(reply, body, raw)
    head = response.header(reply, "cmpl", "text_completion")
    if not body.stream:
        return response.whole(reply, head, await choices.collect())
    return EventStream(
        response.chunks(reply, head, (), choices.step, include_usage=body.includes_usage)
    )


def tokenize_prompts(tokenizer: RawTokenizer, body: CompletionRequest) -> list[tuple[int, ...]]:
    """Blocks."""
    raw = body.prompts()
    if body.suffix:
        return tokenizer.between(raw, body.suffix)
    if body.add_special_tokens is False:
        return list(map(tuple, tokenizer.encode(raw, "prompt", special=True)))
    return tokenizer.prompts(raw)


class _Choices:
    def __init__(self, reply: Reply, body: CompletionRequest, raw: Sequence[RawPrompt]) -> None:
        self._reply = reply
        self._logprobs = body.logprobs is not None
        self._sources = bool(body.token_sources)
        self._ids = bool(body.return_token_ids)
        self._unintroduced = set(range(reply.choices) if self._ids else ())
        self._formatters = [LogprobsFormatter(reply.pieces) for _ in range(reply.choices)]
        self._each = each = body.n or 1
        self._unechoed = {i: raw[i // each] for i in range(reply.choices)} if body.echo else {}
        # By prompt, for each of its tokens but the first.
        self._prompt_logprobs: list[list[Logprobs]] = [[] for _ in raw]

    async def collect(self) -> Iterator[Json]:
        steps: list[list[ReplyStep]] = [[] for _ in range(self._reply.choices)]
        async for step in self._reply:
            if not self._is_of_the_prefill(step):
                steps[step.choice].append(step)
        return (
            self._choice(
                index,
                "".join(step.content for step in each),
                [token for step in each for token in step.tokens],
                each[-1].finish,
            )
            for index, each in enumerate(steps)
        )

    def step(self, step: ReplyStep) -> Json | None:
        if self._is_of_the_prefill(step):
            empty = {"index": step.choice, "text": "", "logprobs": None, "finish_reason": None}
            return None if step.progress is None else empty
        text = step.content
        if not (text or step.finish or self._logprobs or self._sources or self._ids):
            return None
        return self._choice(step.choice, text, step.tokens, step.finish)

    def _is_of_the_prefill(self, step: ReplyStep) -> bool:
        """Keeps the prompt's logprobs for the echo."""
        self._prompt_logprobs[step.choice // self._each] += step.prompt_logprobs or ()
        return step.progress is not None or step.prompt_logprobs is not None

    def _choice(self, index: int, text: str, tokens: Sequence[Token], finish: str | None) -> Json:
        formatter = self._formatters[index]
        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": finish}
        if self._sources:
            choice["token_sources"] = formatter.sources(tokens)
        if self._ids:
            choice["token_ids"] = [token.id for token in tokens]
        if index in self._unintroduced:
            self._unintroduced.remove(index)
            choice["prompt_token_ids"] = self._reply.prompts[index].tokens
        if index in self._unechoed:
            prompt_text, echoed = self._echo(index)
            choice["text"] = prompt_text + text
            tokens = [*echoed, *tokens]
        if self._logprobs:
            choice["logprobs"] = formatter.legacy_logprobs(tokens)
        return choice

    def _echo(self, index: int) -> tuple[str, list[Token]]:
        raw, pieces = self._unechoed.pop(index), self._reply.pieces
        ids = self._reply.prompts[index].tokens
        scores = [None, *self._prompt_logprobs[index // self._each]]
        tokens = [Token(each, logprobs=score) for each, score in zip_longest(ids, scores)]
        if not isinstance(raw, str):
            raw = b"".join(pieces[token] for token in ids).decode(errors="replace")
        elif not raw.encode().lstrip().startswith(pieces[ids[0]].lstrip()):
            # The start token that was added is no part of the text.
            tokens = tokens[1:]
        return raw, tokens if self._logprobs else []
