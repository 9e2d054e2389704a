"""POST /completion and /infill."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Annotated, TypeVar

from fastapi import APIRouter, Body, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from foredraft.api.http.call import Call
from foredraft.api.http.sse import EventStream, json_pieces, json_response
from foredraft.api.llama_server.request import InfillRequest, NativeCompletionRequest, NativeFields
from foredraft.api.llama_server.results import Results
from foredraft.api.openai.completions import CompletionRequest, create_completion
from foredraft.api.serving import engine_client
from foredraft.api.serving.fields import Json
from foredraft.api.serving.prompts import PlainPrompt, Prompts
from foredraft.api.serving.raw_prompts import RawTokenizer, plain_prompts
from foredraft.workers.open_model import OpenModel

router = APIRouter(tags=["llama-server"])

Model = TypeVar("Model", bound=BaseModel)

# What other files leave free for an answer of no stated length.
_ANSWER_TOKENS = 128

# The prompts, and whether context was left out of them.
_Tokenized = tuple[Sequence[tuple[int, ...] | PlainPrompt], bool]
_Tokenize = Callable[[RawTokenizer], _Tokenized]


@router.post("/completion")
async def create_native_completion(request: Request, body: NativeCompletionRequest) -> Response:
    raws, images = body.prompts(), body.images()

    def tokenize(tokenizer: RawTokenizer) -> _Tokenized:
        prompts = [
            tokenizer.with_images(str(raws[index]), images[index]) if index in images else tokens
            for index, tokens in enumerate(tokenizer.prompts(raws))
        ]
        return prompts, False

    return await _answer(request, body, tokenize)


@router.post("/completions")
async def create_either_completion(request: Request, body: Annotated[Json, Body()]) -> Response:
    """OpenAI's for a body with `model` and without `n_predict`, and otherwise /completion."""
    if "model" in body and "n_predict" not in body:
        return await create_completion(request, _validated(CompletionRequest, body))
    return await create_native_completion(request, _validated(NativeCompletionRequest, body))


@router.post("/infill")
async def create_infill(request: Request, body: InfillRequest) -> Response:
    extra = body.input_extra or []
    answer_tokens = body.reply_options().max_tokens or -1
    answer_tokens = _ANSWER_TOKENS if answer_tokens < 0 else answer_tokens

    def tokenize(tokenizer: RawTokenizer) -> _Tokenized:
        given = [body.input_prefix, body.prompt or "", body.input_suffix]
        before, begun, suffix = tokenizer.encode(given, "input_prefix")
        prefix = before + begun
        needed = len(tokenizer.infill(prefix, suffix, "input_suffix", [])) + answer_tokens
        snippets = tokenizer.last_snippets(extra, tokenizer.context_size - needed)
        prompt = tokenizer.infill(prefix, suffix, "input_suffix", snippets)
        return [prompt], len(snippets) < len(extra)

    return await _answer(request, body, tokenize)


async def _answer(request: Request, body: NativeFields, tokenize: _Tokenize) -> Response:
    options, grammar, truncated = body.reply_options(), body.constraint(), False

    def prompts(model: OpenModel) -> Prompts:
        nonlocal truncated
        tokenizer = RawTokenizer(request, model)
        tokens, truncated = tokenize(tokenizer)
        return plain_prompts(tokenizer, body, tokens, grammar)

    # The limits on lines must see the text as it is written.
    live = body.n_indent or body.t_max_predict_ms
    fields = body.model_copy(update={"stream": True}) if live else body
    reply = await engine_client.start(request, fields, options, prompts)
    results = Results(reply, body, Call.of(request.scope).generations, truncated)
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
