"""`/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from foredraft.api.http.faults import anthropic_error
from foredraft.api.http.sse import EventStream, compact_json, event
from foredraft.api.messages.request import MessagesRequest
from foredraft.api.messages.writer import MessageWriter
from foredraft.api.serving import chat
from foredraft.api.serving.engine_client import ReplyOptions

router = APIRouter(tags=["Anthropic"])


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, request: Request) -> Response:
    options = ReplyOptions(max_tokens=body.max_tokens, stop=tuple(body.stop_sequences or ()))
    reply = await chat.start_reply(request, body, body.conversation(), options)
    writer = MessageWriter(reply)
    if not body.stream:
        async for step in reply:
            list(writer.step(step))
        return Response(compact_json(writer.whole()), media_type="application/json")

    async def events() -> AsyncGenerator[bytes, None]:
        yield event(writer.start(), "message_start")
        async for step in reply:
            if data := b"".join(event(each, each["type"]) for each in writer.step(step)):
                yield data

    return EventStream(
        events(),
        heartbeat=lambda: event({"type": "ping"}, "ping"),
        on_error=lambda fault: event(anthropic_error(fault), "error"),
    )


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(body: MessagesRequest, request: Request) -> dict[str, int]:
    tokens = await chat.prompt_tokens(request, body.model, body.conversation())
    return {"input_tokens": len(tokens)}
