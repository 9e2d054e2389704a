"""POST /v1/embeddings, and llama-server's /embeddings."""

import base64
import dataclasses
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field
from pydantic_core import to_json

from foredraft.api.http.sse import json_response
from foredraft.api.pooling.inputs import (
    MAX_INPUTS,
    PooledInputs,
    PoolingFields,
    check_length,
    encode_inputs,
    open_pooling_model,
    pooling_request,
    run_inputs,
)
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import EngineClient
from foredraft.api.serving.raw_prompts import (
    AnyPrompts,
    RawPrompt,
    RawTokenizer,
    split_prompts,
    starts_with_text,
)
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.pooling import PoolingRequest, Vectors
from foredraft.workers.open_model import OpenModel

router = APIRouter(tags=["Embeddings"])

# Without pooling, every token has a vector in the answer.
MAX_UNPOOLED_TOKENS = 8192


class EmbeddingRequest(PoolingFields):
    input: AnyPrompts | None = Field(None, description="A text or token ids, or a list of them.")
    content: AnyPrompts | None = Field(None, description="llama-server's name for `input`.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, description="Keeps the first so many.")
    embd_normalize: int = Field(
        2, ge=-1, le=8, description="The norm that becomes 1. -1: none. 0: scaled to fill 16 bits."
    )

    def inputs(self) -> list[RawPrompt]:
        given = self.content if self.input is None else self.input
        if given is None:
            raise InvalidRequestError("'input' is required.", "input")
        return split_prompts(given, "input")


@router.post("/v1/embeddings")
async def create_embeddings(request: Request, body: EmbeddingRequest) -> Response:
    model, result = await embed(request, body)
    data = (
        {"object": "embedding", "index": index, "embedding": _encoded(row, body)}
        for index, row in enumerate(result.vectors)
    )
    return json_response(
        {"object": "list", "data": data, "model": model.name, "usage": result.usage}
    )


@router.post("/embedding", include_in_schema=False)
@router.post("/embeddings")
async def create_native_embeddings(request: Request, body: EmbeddingRequest) -> Response:
    """llama-server's list, with a matrix for each input. With `model` and `input`, OpenAI's."""
    if {"model", "input"} <= body.model_fields_set:
        return await create_embeddings(request, body)
    model, result = await embed(request, body, by_token=True)
    rows = result.input_lengths if _is_unpooled(model) else [1] * len(result.input_lengths)
    matrices = np.split(result.vectors, list(accumulate(rows))[:-1])
    return json_response(
        {"index": index, "embedding": map(numbers, each)} for index, each in enumerate(matrices)
    )


async def embed(
    request: Request, body: EmbeddingRequest, *, by_token: bool = False
) -> tuple[OpenModel, PooledInputs]:
    """`by_token` says that the caller can take a row for each token."""
    inputs = body.inputs()
    limits.check(len(inputs), MAX_INPUTS, "inputs", "input")
    client = await open_pooling_model(request, body.model, "embed")
    model = client.model
    if _is_unpooled(model) and not by_token:
        raise InvalidRequestError(
            f"'{model.name}' has the pooling 'none', so it gives a vector for each token. Use "
            "/embedding, or set recipe_options.pooling.",
            "model",
        )
    result = await run_inputs(client, await client.run(_tokenize, request, client, inputs, body))
    width = result.vectors.shape[1]
    if body.dimensions and body.dimensions > width:
        message = f"'dimensions' is {body.dimensions}, but '{model.name}' has only {width}."
        raise InvalidRequestError(message, "dimensions")
    vectors = result.vectors[:, : body.dimensions]
    if not _is_unpooled(model):
        vectors = _normalized(vectors, body.embd_normalize)
    return model, dataclasses.replace(result, vectors=vectors)


def numbers(vector: Vectors) -> bytes:
    """As JSON, without the digits that 32 bits never held."""
    return to_json(vector.astype(np.float64).round(9).tolist())


def _tokenize(
    request: Request, client: EngineClient, inputs: Sequence[RawPrompt], body: PoolingFields
) -> PoolingRequest:
    tokenizer, vocabulary = RawTokenizer(client), client.model.vocabulary
    cut = body.cut_length(tokenizer.context_size)
    encoded = encode_inputs(tokenizer, inputs, "input", cut is not None)
    tokenized = []
    for index, raw in enumerate(inputs):
        opening, closing = vocabulary.opening, vocabulary.closing
        if not starts_with_text(raw):
            _check_vocabulary(request, encoded[index], opening, closing, f"input[{index}]")
            opening = closing = ()
        room = cut and max(0, cut - len(opening) - len(closing))
        tokens = [*opening, *encoded[index][:room], *closing]
        check_length(tokens, tokenizer.context_size, f"input[{index}]")
        tokenized.append(tokens)
    if _is_unpooled(client.model):
        limits.check(sum(map(len, tokenized)), MAX_UNPOOLED_TOKENS, "unpooled tokens", "input")
    return pooling_request(client, tokenized)


def _check_vocabulary(
    request: Request,
    tokens: Sequence[int],
    opening: Sequence[int],
    closing: Sequence[int],
    param: str,
) -> None:
    """Through OpenAI's client, ids without the model's markers are those of OpenAI's vocabulary."""
    markers = {*opening, *closing}
    is_unmarked = bool(markers and tokens) and markers.isdisjoint((tokens[0], tokens[-1]))
    if is_unmarked and "OpenAI" in request.headers.get("user-agent", ""):
        raise InvalidRequestError(
            f"'{param}' has token ids without this model's start or end token, so they seem to be "
            "from OpenAI's vocabulary, and would mean other words. Send text. In LangChain, set "
            "check_embedding_ctx_length=False.",
            param,
        )


def _is_unpooled(model: OpenModel) -> bool:
    return model.recipe.recipe_options.pooling == "none"


def _normalized(vectors: Vectors, order: int) -> Vectors:
    if order < 0:
        return vectors
    norms = np.linalg.norm(vectors.astype(np.float64), order or np.inf, axis=1, keepdims=True)
    scale = (1 if order else 32760) / np.where(norms > 0, norms, 1)
    return np.asarray(vectors * scale, np.float32)


def _encoded(vector: Vectors, body: EmbeddingRequest) -> str | bytes:
    if body.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return numbers(vector)
