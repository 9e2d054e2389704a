"""POST /v1/completions."""

from collections.abc import Sequence
from typing import cast

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from foredraft.api import generating, limits
from foredraft.api.fields import Items
from foredraft.api.openai import envelope
from foredraft.api.openai.envelope import Json
from foredraft.api.openai.options import OpenAIFields
from foredraft.api.openai.token_details import TokenDetails
from foredraft.api.prompts import PlainPrompt, Prompts
from foredraft.api.reply import Reply, ReplyStep
from foredraft.api.sse import EventStream, compact_json
from foredraft.chat.reply import ContentText
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.events import Token
from foredraft.workers.opening import OpenModel

router = APIRouter(tags=["OpenAI"])

RawPrompt = str | list[int]


class CompletionRequest(OpenAIFields):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    max_tokens: int | None = Field(16, ge=0, description="Null runs until the context is full.")
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool | None = None
    suffix: str | None = Field(None, description="Refused: put the model's markers in `prompt`.")
    best_of: int | None = Field(None, description="Refused unless it equals `n`.")

    def prompts(self) -> Sequence[RawPrompt]:
        if self.suffix:
            raise InvalidRequestError(
                "'suffix' is not supported. Write the model's fill-in-the-middle tokens into "
                "'prompt'.",
                "suffix",
            )
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequestError("'best_of' is not supported. Use 'n'.", "best_of")
        given = self.prompt
        if isinstance(given, str) or not given or isinstance(given[0], int):
            return [cast(RawPrompt, given)]
        limits.check(len(given), limits.PROMPTS, "prompts", "prompt")
        limits.check(len(given) * (self.n or 1), limits.CHOICES, "choices over all prompts", "n")
        return cast(Sequence[RawPrompt], given)


@router.post("/v1/completions")
async def create_completion(request: Request, body: CompletionRequest) -> Response:
    raw, grammar = body.prompts(), body.constraint()

    def tokenize(model: OpenModel) -> Prompts:
        prompts = [PlainPrompt(prompt_tokens(each, model), grammar) for each in raw]
        if not generating.wants_guidance(body):
            return Prompts(prompts)
        if body.negative_prompt:
            return Prompts(prompts, [prompt_tokens(body.negative_prompt, model)] * len(prompts))
        # With nothing to steer away from, the second sequence has as little context as it can.
        return Prompts(prompts, [prompt.tokens[-1:] for prompt in prompts])

    options = body.options(body.max_tokens, body.logprobs)
    reply = await generating.start(request, body, options, tokenize)
    choices = _Choices(reply, body, raw)
    head = envelope.header(reply, "cmpl", "text_completion")
    if not body.stream:
        wholes = [
            choices.choice(index, each.message.content, each.tokens, each.finish)
            for index, each in enumerate(await reply.collect())
        ]
        return envelope.whole(reply, head, wholes)
    return EventStream(
        envelope.chunks(reply, head, (), choices.step, include_usage=body.includes_usage)
    )


def prompt_tokens(prompt: RawPrompt, model: OpenModel) -> tuple[int, ...]:
    if not isinstance(prompt, str):
        generating.check_tokens(prompt, model, "prompt")
        return tuple(prompt)
    vocabulary = model.vocabulary
    tokens = vocabulary.encode(prompt, special=True)
    if vocabulary.bos is not None and vocabulary.adds_bos and tokens[:1] != [vocabulary.bos]:
        tokens.insert(0, vocabulary.bos)
    return tuple(tokens)


class _Choices:
    def __init__(self, reply: Reply, body: CompletionRequest, raw: Sequence[RawPrompt]) -> None:
        self._reply = reply
        self._logprobs = body.logprobs is not None
        self._sources = bool(body.token_sources)
        self._ids = bool(body.return_token_ids)
        self._unintroduced = set(range(reply.choices) if self._ids else ())
        self._details = [TokenDetails(reply.pieces) for _ in range(reply.choices)]
        each = body.n or 1
        self._unechoed = {i: raw[i // each] for i in range(reply.choices)} if body.echo else {}

    def step(self, step: ReplyStep) -> str | None:
        text = "".join([part.text for part in step.parts if isinstance(part, ContentText)])
        if not (text or step.finish or self._logprobs or self._sources or self._ids):
            return None
        return compact_json(self.choice(step.choice, text, step.tokens, step.finish))

    def choice(self, index: int, text: str, tokens: Sequence[Token], finish: str | None) -> Json:
        details = self._details[index]
        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": finish}
        if self._sources:
            choice["token_sources"] = details.sources(tokens)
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
            choice["logprobs"] = details.legacy_logprobs(tokens)
        return choice

    def _echo(self, index: int) -> tuple[str, list[Token]]:
        raw, pieces = self._unechoed.pop(index), self._reply.pieces
        tokens = self._reply.prompts[index].tokens
        if not isinstance(raw, str):
            raw = b"".join(pieces[token] for token in tokens).decode(errors="replace")
        elif not raw.encode().lstrip().startswith(pieces[tokens[0]].lstrip()):
            # The start token that was added is no part of the text.
            tokens = tokens[1:]
        return raw, [Token(token) for token in tokens] if self._logprobs else []
