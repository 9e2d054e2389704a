"""What the embedding and reranking routes share: choosing the model, and encoding its inputs."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request

from foredraft.api.services import Services
from foredraft.api.serving.engine_client import EngineClient
from foredraft.api.serving.fields import Count, ModelFields
from foredraft.api.serving.raw_prompts import MOST_CHARACTERS_A_TOKEN, RawPrompt, RawTokenizer
from foredraft.contracts.errors import (
    ContextOverflowError,
    InvalidRequestError,
    ModelFailedError,
    RequestCancelledError,
    UnknownModelError,
)
from foredraft.contracts.events import Failed, RequestStats
from foredraft.contracts.pooling import Pooled, PoolingRequest, Vectors
from foredraft.workers.generation import OutputQueue
from foredraft.workers.pool import DEFAULT_MODEL

Task = Literal["embed", "rerank"]

# In one request.
MAX_INPUTS = 2048
MAX_TOKENS = 1 << 20

_NAMES = {"generate": "a chat model", "embed": "an embedding model", "rerank": "a reranking model"}
_STARTERS = {"embed": "all-minilm-l6-v2", "rerank": "ms-marco-minilm-l6-v2"}


class PoolingFields(ModelFields):
    truncate: bool | None = Field(None, description="Cuts the end off a text that is too long.")
    truncate_prompt_tokens: Count | None = Field(
        None, description="vLLM's field: cuts each input to this many tokens. -1: as many as fit."
    )

    def cut_length(self, context_size: int) -> int | None:
        """The length to which an input is cut, with the tokens that the model puts around it."""
        if (asked := self.truncate_prompt_tokens or 0) > 0:
            return min(asked, context_size)
        return context_size if self.truncate or asked else None


@dataclass(frozen=True)
class PooledInputs:
    vectors: Vectors
    input_lengths: tuple[int, ...]
    stats: RequestStats

    @property
    def usage(self) -> dict[str, int]:
        tokens = sum(self.input_lengths)
        return {"prompt_tokens": tokens, "total_tokens": tokens}


async def open_pooling_model(request: Request, name: str, task: Task) -> EngineClient:
    """`default`, and an id that only the alias `*` answers to, mean a model for this task."""
    services = Services.of(request)
    if name == DEFAULT_MODEL or await _only_wildcard_knows(services, name):
        name = await _first_for(services, task) or name
    hint = f"`foredraft pull {_STARTERS[task]}` fetches one."
    try:
        client = await EngineClient.open(request, name)
    except UnknownModelError:
        if name != DEFAULT_MODEL:
            raise
        raise UnknownModelError(f"Name {_NAMES[task]} in 'model'. {hint}") from None
    model = client.model
    if (actual := model.task) != task:
        message = f"'{model.name}' is {_NAMES[actual]}, and this route needs {_NAMES[task]}. {hint}"
        raise InvalidRequestError(message, "model")
    client.check_queue()
    return client


async def _only_wildcard_knows(services: Services, name: str) -> bool:
    try:
        await services.pool.recipe(name)
    except UnknownModelError:
        await services.pool.recipe(name, any_name=True)
        return True
    return False


async def _first_for(services: Services, task: Task) -> str | None:
    """Of the models named at startup, and then of the others that are loaded."""
    pool = services.pool
    loaded = {each.name: each.task for each in pool.statuses() if each.task}
    for name in dict.fromkeys([*pool.served, *loaded]):
        found = loaded.get(name)
        if found is None:
            # Only its GGUF may say what it is for.
            spec = await asyncio.to_thread(services.catalog.locate, pool.served[name])
            found = (spec.recipe if spec else pool.served[name]).recipe_options.task
        if found == task:
            return name
    return None


def encode_inputs(
    tokenizer: RawTokenizer, raws: Sequence[RawPrompt], param: str, truncate: bool
) -> list[list[int]]:
    """With `truncate`, the caller cuts the tokens, and text that cannot count is never read."""
    if truncate:
        end = MOST_CHARACTERS_A_TOKEN * tokenizer.context_size
        raws = [raw[:end] if isinstance(raw, str) else raw for raw in raws]
    try:
        return tokenizer.encode(raws, param, fit=not truncate)
    except ContextOverflowError as error:
        raise _too_large(f"about {error.prompt_tokens}", error.context_size, param) from None


def check_length(tokens: Sequence[int], context_size: int, param: str) -> None:
    if not tokens:
        raise InvalidRequestError(f"'{param}' is empty.", param)
    if len(tokens) > context_size:
        raise _too_large(str(len(tokens)), context_size, param)


def _too_large(count: str, context_size: int, param: str) -> InvalidRequestError:
    advice = "Shorten it." if param == "query" else 'Split it, or send "truncate": true.'
    return InvalidRequestError(
        f"'{param}' is too large: it has {count} tokens, and the model reads {context_size}. "
        + advice,
        param,
    )


def pooling_request(client: EngineClient, inputs: Sequence[Sequence[int]]) -> PoolingRequest:
    lengths = tuple(map(len, inputs))
    if sum(lengths) > MAX_TOKENS:
        raise InvalidRequestError(
            f"The inputs have {sum(lengths)} tokens in all; the limit is {MAX_TOKENS}."
        )
    return PoolingRequest(client.call.id, tuple(chain.from_iterable(inputs)), input_lengths=lengths)


async def run_inputs(client: EngineClient, prepared: PoolingRequest) -> PooledInputs:
    outputs, model = OutputQueue(), client.model
    generation = client.submit(prepared, outputs, streamed=False)
    event = await outputs.get()
    if isinstance(event, Failed):
        raise event.error
    if not isinstance(event, Pooled):
        raise RequestCancelledError("The request was cancelled.")
    if not np.isfinite(event.vectors).all():
        raise ModelFailedError(f"Model '{model.name}' computed a value that is not a number.")
    return PooledInputs(event.vectors, prepared.input_lengths, generation.stats)
