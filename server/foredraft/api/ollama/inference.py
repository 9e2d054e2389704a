"""POST /api/chat, /api/generate and /api/embed."""

import time

from fastapi import APIRouter, Request, Response
from pydantic import Field

from foredraft.api.http.call import Call
from foredraft.api.http.sse import json_response
from foredraft.api.ollama.request import (
    OllamaChatRequest,
    OllamaFields,
    OllamaGenerateRequest,
    model_id,
)
from foredraft.api.ollama.writer import Writer, nanoseconds
from foredraft.api.pooling.embeddings import EmbeddingRequest, embed, numbers
from foredraft.api.pooling.inputs import open_pooling_model
from foredraft.api.services import Services
from foredraft.api.serving.chat import start_reply
from foredraft.api.serving.engine_client import EngineClient
from foredraft.api.serving.fields import Body, GenerationFields, Items
from foredraft.api.serving.prompts import Prompts
from foredraft.api.serving.raw_prompts import RawTokenizer, plain_prompts

router = APIRouter(tags=["Ollama"])


class OllamaEmbedRequest(Body):
    model: str = Field("default", max_length=512)
    input: str | Items[str] | None = None
    truncate: bool | None = Field(True, description="False refuses an input that is too long.")
    dimensions: int | None = Field(None, ge=0)


class OllamaEmbeddingsRequest(Body):
    model: str = Field("default", max_length=512)
    prompt: str = ""


@router.post("/api/chat")
async def chat(request: Request, body: OllamaChatRequest) -> Response:
    """Without messages it loads the model."""
    writer, name = Writer(body), await model_id(request, body.model)
    if not body.messages:
        return writer.without_reply(await _load_or_unload(request, name, body))
    reply = await start_reply(request, body.fields(name), body.conversation(), body.reply_options())
    return await writer.respond(reply)


@router.post("/api/generate")
async def generate(request: Request, body: OllamaGenerateRequest) -> Response:
    """Without a prompt it loads the model."""
    body.check()
    writer, name = Writer(body), await model_id(request, body.model)
    if not (body.prompt or body.suffix or body.images):
        return writer.without_reply(await _load_or_unload(request, name, body))
    fields, options = body.fields(name), body.reply_options()
    if not (body.raw or body.suffix):
        return await writer.respond(
            await start_reply(request, fields, body.conversation(), options)
        )
    client = await EngineClient.open_to_generate(request, name)
    prompts = await client.run(_raw_prompts, RawTokenizer(client), body, fields)
    return await writer.respond(await client.generate(fields, options, prompts))


def _raw_prompts(
    tokenizer: RawTokenizer, body: OllamaGenerateRequest, fields: GenerationFields
) -> Prompts:
    raw = [body.prompt or ""]
    tokens = tokenizer.between(raw, body.suffix) if body.suffix else tokenizer.prompts(raw)
    return plain_prompts(tokenizer, fields, tokens, body.constraint())


@router.post("/api/embed")
async def embed_inputs(request: Request, body: OllamaEmbedRequest) -> Response:
    """Without input it loads the model."""
    began, name = time.monotonic(), await model_id(request, body.model)
    if not body.input:
        model = (await open_pooling_model(request, name, "embed")).model
        await Services.of(request).pool.load(model.name, Call.of(request.scope).caller)
        return json_response({"model": body.model, "embeddings": []})
    asked = EmbeddingRequest(
        model=name,
        input=[body.input] if isinstance(body.input, str) else [*body.input],
        truncate=body.truncate is not False,
        dimensions=body.dimensions or None,
    )
    _, result = await embed(request, asked)
    counts = {
        "total_duration": nanoseconds(time.monotonic() - began),
        "load_duration": nanoseconds(result.stats.queue_seconds),
        "prompt_eval_count": sum(result.input_lengths),
    }
    return json_response(
        {"model": body.model, "embeddings": map(numbers, result.vectors), **counts}
    )


@router.post("/api/embeddings")
async def embed_prompt(request: Request, body: OllamaEmbeddingsRequest) -> Response:
    """The older route, for one text. Its vector is not normalized."""
    name = await model_id(request, body.model)
    asked = EmbeddingRequest(model=name, input=body.prompt, truncate=True, embd_normalize=-1)
    _, result = await embed(request, asked)
    return json_response({"embedding": numbers(result.vectors[0])})


async def _load_or_unload(request: Request, name: str, body: OllamaFields) -> str:
    pool, call = Services.of(request).pool, Call.of(request.scope)
    if body.unloads:
        name = (await pool.recipe(name)).model_name
        call.manage("unload", name)
        await pool.unload(name)
        return "unload"
    await pool.load((await EngineClient.open(request, name)).model.name, call.caller)
    return "load"
