"""`/v1/responses`."""

from collections.abc import AsyncGenerator, Iterator
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from foredraft.api.http.call import Call
from foredraft.api.http.sse import EventStream, compact_json
from foredraft.api.responses.request import ResponsesRequest
from foredraft.api.responses.store import History, ResponseStore
from foredraft.api.responses.writer import CompactionWriter, ResponseWriter
from foredraft.api.serving import chat
from foredraft.api.serving.engine_client import ReplyOptions
from foredraft.api.serving.reply import Reply, ReplyStep
from foredraft.chat.reply import JsonEvent
from foredraft.contracts.errors import ContextOverflowError

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, request: Request) -> Response:
    history = History(request, body)
    conversation, tools = body.read(history.items)
    options = ReplyOptions(max_tokens=body.max_output_tokens)
    kind = CompactionWriter if body.compacts else ResponseWriter
    writer = kind(Call.of(request.scope).id, body, tools)
    try:
        reply = await chat.start_reply(request, body, conversation, options)
    except ContextOverflowError as overflow:
        if not body.stream:
            raise
        # Codex knows an overflow only as a failed response inside a stream.
        return _stream(writer, overflow, history)
    writer.response["model"] = reply.model
    if body.stream:
        return _stream(writer, reply, history)
    async for step in reply:
        list(_events(writer, step, reply, history))
    return Response(compact_json(writer.response), media_type="application/json")


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, request: Request) -> dict[str, Any]:
    return {"object": "response.input_tokens", "input_tokens": len(await tokens_of(request, body))}


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, request: Request) -> Response:
    stored = ResponseStore.of(request).get(Call.of(request.scope).cache_salt, response_id)
    if stored is None:
        raise _not_found(response_id)
    return Response(stored.response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> dict[str, Any]:
    if not ResponseStore.of(request).delete(Call.of(request.scope).cache_salt, response_id):
        raise _not_found(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


async def tokens_of(request: Request, body: ResponsesRequest) -> tuple[int, ...]:
    conversation, _ = body.read(History(request, body).items)
    return await chat.prompt_tokens(request, body.model, conversation)


def _not_found(response_id: str) -> HTTPException:
    return HTTPException(404, f"Response with id '{response_id[:80]}' not found.")


def _events(
    writer: ResponseWriter, step: ReplyStep, reply: Reply, history: History
) -> Iterator[JsonEvent]:
    """The response is stored before its last event is sent, since the next turn may follow it."""
    yield from writer.step(step, reply)
    if step.finish and writer.response["store"]:
        history.save(writer.response)


def _stream(
    writer: ResponseWriter, reply: Reply | ContextOverflowError, history: History
) -> EventStream:
    async def events() -> AsyncGenerator[bytes, None]:
        yield writer.encode([writer.state("created"), writer.state("in_progress")])
        if isinstance(reply, ContextOverflowError):
            raise reply
        async for step in reply:
            if data := writer.encode(_events(writer, step, reply, history)):
                yield data

    return EventStream(
        events(),
        # Codex's idle timer counts events, and a comment is none.
        heartbeat=lambda: writer.encode([writer.state("in_progress")]),
        on_error=lambda fault: writer.encode([writer.failed(fault)]),
    )
