"""POST /completion and /infill."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, TypeVar

from fastapi import APIRouter, Body, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from foredraft.api.http.sse import EventStream, json_pieces, json_response
from foredraft.api.llama_server.request import InfillRequest, NativeCompletionRequest, NativeFields
from foredraft.api.llama_server.results import Results
from foredraft.api.openai.completions import CompletionRequest, create_completion
from foredraft.api.serving.engine_client import EngineClient, Prompts
from foredraft.api.serving.fields import Json
from foredraft.api.serving.raw_prompts import RawTokenizer

router = APIRouter(tags=["llama-server"])

Model = TypeVar("Model", bound=BaseModel)

# What other files leave free for an answer of no stated length.
_ANSWER_TOKENS = 128


@router.post("/completion")
async def create_native_completion(request: Request, body: NativeCompletionRequest) -> Response:
    client = await EngineClient.open_to_generate(request, body.model)
    return await _answer(client, body, await client.run(_prompts, RawTokenizer(client), body))


@router.post("/completions")
async def create_either_completion(request: Request, body: Annotated[Json, Body()]) -> Response:
    """OpenAI's for a body with `model` and without `n_predict`, and otherwise /completion."""
    if "model" in body and "n_predict" not in body:
        return await create_completion(request, _validated(CompletionRequest, body))
    return await create_native_completion(request, _validated(NativeCompletionRequest, body))


@router.post("/infill")
async def create_infill(request: Request, body: InfillRequest) -> Response:
    client = await EngineClient.open_to_generate(request, body.model)
    return await _answer(client, body, *await client.run(_infill, RawTokenizer(client), body))


def _prompts(tokenizer: RawTokenizer, body: NativeCompletionRequest) -> Prompts:
    raws, images = body.prompts(), body.images()
    prompts = [
        tokenizer.with_images(str(raws[index]), images[index]) if index in images else tokens
        for index, tokens in enumerate(tokenizer.prompts(raws))
    ]
    return tokenizer.to_generate(body, prompts, body.constraint())


def _infill(tokenizer: RawTokenizer, body: InfillRequest) -> tuple[Prompts, bool]:
    """The prompt, and whether context was left out of it."""
    extra = body.input_extra or []
    answer_tokens = body.reply_options().max_tokens or -1
    answer_tokens = _ANSWER_TOKENS if answer_tokens < 0 else answer_tokens
    given = [body.input_prefix, body.prompt or "", body.input_suffix]
    before, begun, suffix = tokenizer.encode(given, "input_prefix")
    prefix = before + begun
    needed = len(tokenizer.infill(prefix, suffix, "input_suffix", [])) + answer_tokens
    snippets = tokenizer.last_snippets(extra, tokenizer.context_size - needed)
    prompt = tokenizer.infill(prefix, suffix, "input_suffix", snippets)
    return tokenizer.to_generate(body, [prompt], body.constraint()), len(snippets) < len(extra)


async def _answer(
    client: EngineClient, body: NativeFields, prompts: Prompts, truncated: bool = False
) -> Response:
    # The limits on lines must see the text as it is written.
    live = body.n_indent or body.t_max_predict_ms
    fields = body.model_copy(update={"stream": True}) if live else body
    reply = await client.generate(fields, body.reply_options(), prompts)
    results = Results(reply, body, client.call.generations, truncated)
    if body.stream:
        return EventStream(_events(results))
    return json_response(await results.whole())


async def _events(results: Results) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(results.stream()) as stream:
        async for result in stream:
            for piece in json_pieces(result, "data: ", "\n\n"):
                yield piece


def _validated(kind: type[Model], body: Json) -> Model:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        problems = [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(problems) from None
