"""POST /api/chat, /api/generate and /api/embed."""

import time

from fastapi import APIRouter, Request, Response
from pydantic import Field

from foredraft.api.http.call import Call
from foredraft.api.http.sse import json_response
from foredraft.api.ollama import history
from foredraft.api.ollama.request import (
    KeepAlive,
    OllamaChatRequest,
    OllamaFields,
    OllamaGenerateRequest,
    model_id,
)
from foredraft.api.ollama.writer import Writer, nanoseconds
from foredraft.api.pooling.embeddings import EmbeddingRequest, embed, numbers
from foredraft.api.pooling.inputs import open_pooling_model
from foredraft.api.services import Services
from foredraft.api.serving.chat import prepared, start_reply
from foredraft.api.serving.engine_client import EngineClient, Prompts
from foredraft.api.serving.fields import GenerationFields, Items, ModelFields
from foredraft.api.serving.raw_prompts import RawTokenizer
from foredraft.api.serving.reply import Reply

router = APIRouter(tags=["Ollama"])


class OllamaEmbedRequest(ModelFields):
    input: str | Items[str] | None = None
    truncate: bool | None = Field(True, description="False refuses an input that is too long.")
    dimensions: int | None = Field(None, ge=0)
    keep_alive: KeepAlive = None


class OllamaEmbeddingsRequest(ModelFields):
    prompt: str = ""
    keep_alive: KeepAlive = None


@router.post("/api/chat")
async def chat(request: Request, body: OllamaChatRequest) -> Response:
    """Without messages it loads the model."""
    writer, name = Writer(body), await model_id(request, body.model)
    if not body.messages:
        return writer.without_reply(await _load_or_unload(request, name, body))
    conversation, options = body.conversation(), body.reply_options()
    if body.truncate is not False and any(m.role == "assistant" for m in conversation.messages):
        client = await _loaded(request, name)
        whole = await client.run(prepared, request, client, conversation)
        longest = history.longest_prompt(client.context_size, options.max_tokens)
        kept = await history.without_oldest(client, whole, longest)
        if count := len(whole.messages) - len(kept.messages):
            conversation = kept
            _note_dropped(request, writer, count, "messages")
    reply = await start_reply(request, body.fields(name), conversation, options)
    return await _respond(request, body, writer, reply)


@router.post("/api/generate")
async def generate(request: Request, body: OllamaGenerateRequest) -> Response:
    """Without a prompt it loads the model."""
    body.check()
    writer, name = Writer(body), await model_id(request, body.model)
    if not (body.prompt or body.suffix or body.images):
        return writer.without_reply(await _load_or_unload(request, name, body))
    fields, options = body.fields(name), body.reply_options()
    if body.context:
        client = await _loaded(request, name)
        conversation = await client.run(prepared, request, client, body.conversation())
        longest = history.longest_prompt(client.context_size, options.max_tokens)
        longest -= sum((await history.image_tokens(client, conversation)).values())
        limit = None if body.truncate is False else longest
        prompt, count = await client.run(
            history.after_context, client, conversation, body.context, limit
        )
        client.call.notes += prompt.notes
        if count:
            _note_dropped(request, writer, count, "tokens")
        reply = await client.generate(fields, options, Prompts([prompt]))
    elif body.is_templated:
        reply = await start_reply(request, fields, body.conversation(), options)
    else:
        client = await EngineClient.open_to_generate(request, name)
        prompts = await client.run(_raw_prompts, RawTokenizer(client), body, fields)
        reply = await client.generate(fields, options, prompts)
    return await _respond(request, body, writer, reply)


async def _loaded(request: Request, name: str) -> EngineClient:
    """Unless the recipe fixes the context's size, only the load tells it."""
    client = await EngineClient.open_to_generate(request, name)
    pool, model = Services.of(request).pool, client.model
    if model.recipe.recipe_options.ctx_size or pool.status(model.name).info:
        return client
    await pool.load(model.name, client.call.caller)
    return await EngineClient.open_to_generate(request, name)


def _note_dropped(request: Request, writer: Writer, count: int, unit: str) -> None:
    writer.dropped = {"truncated": True, f"dropped_{unit}": count}
    Call.of(request.scope).notes.append(f"truncated: the oldest {count} {unit} are dropped to fit")


async def _respond(request: Request, body: OllamaFields, writer: Writer, reply: Reply) -> Response:
    writer.ignored += _keep_alive(request, reply.model, body.keep_alive)
    return await writer.respond(reply)


def _keep_alive(request: Request, name: str, seconds: float | str | None) -> list[str]:
    """Names the field if it is ignored. It decides for every key, so only an admin's counts."""
    if seconds is None:
        return []
    call = Call.of(request.scope)
    if not call.caller.is_admin:
        call.notes.append("keep_alive: ignored, since this is not an admin key")
        return ["keep_alive"]
    Services.of(request).pool.keep_alive(name, float(seconds))
    return []


def _raw_prompts(
    tokenizer: RawTokenizer, body: OllamaGenerateRequest, fields: GenerationFields
) -> Prompts:
    raw = [body.prompt or ""]
    tokens = tokenizer.between(raw, body.suffix) if body.suffix else tokenizer.prompts(raw)
    return tokenizer.to_generate(fields, tokens, body.constraint())


@router.post("/api/embed")
async def embed_inputs(request: Request, body: OllamaEmbedRequest) -> Response:
    """Without input it loads the model."""
    began, name = time.monotonic(), await model_id(request, body.model)
    if not body.input:
        model = (await open_pooling_model(request, name, "embed")).model
        await Services.of(request).pool.load(model.name, Call.of(request.scope).caller)
        _keep_alive(request, model.name, body.keep_alive)
        return json_response({"model": body.model, "embeddings": []})
    asked = EmbeddingRequest(
        model=name,
        input=[body.input] if isinstance(body.input, str) else [*body.input],
        truncate=body.truncate is not False,
        dimensions=body.dimensions or None,
    )
    model, result = await embed(request, asked)
    _keep_alive(request, model.name, body.keep_alive)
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
    model, result = await embed(request, asked)
    _keep_alive(request, model.name, body.keep_alive)
    return json_response({"embedding": numbers(result.vectors[0])})


async def _load_or_unload(request: Request, name: str, body: OllamaFields) -> str:
    pool, call = Services.of(request).pool, Call.of(request.scope)
    if body.keep_alive == 0:
        name = (await pool.recipe(name)).model_name
        call.manage("unload", name)
        await pool.unload(name)
        return "unload"
    name = (await EngineClient.open(request, name)).model.name
    await pool.load(name, call.caller)
    _keep_alive(request, name, body.keep_alive)
    return "load"
