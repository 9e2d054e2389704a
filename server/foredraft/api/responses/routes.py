"""`/v1/responses`."""

from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from foredraft.api import conversing
from foredraft.api.call import Call
from foredraft.api.generating import ReplyOptions
from foredraft.api.reply import Reply
from foredraft.api.responses.request import ResponsesRequest
from foredraft.api.responses.writer import ResponseWriter
from foredraft.api.sse import EventStream, compact_json
from foredraft.contracts.errors import ContextOverflowError

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, request: Request) -> Response:
    tools = body.offered_tools()
    options = ReplyOptions(max_tokens=body.max_output_tokens)
    writer = ResponseWriter(Call.of(request.scope).id, body, tools)
    try:
        reply = await conversing.start_reply(request, body, body.to_conversation(tools), options)
    except ContextOverflowError as overflow:
        if not body.stream:
            raise
        # Codex knows an overflow only as a failed response inside a stream.
        return _stream(writer, overflow)
    writer.response["model"] = reply.model
    if body.stream:
        return _stream(writer, reply)
    async for step in reply:
        list(writer.step(step, reply))
    return Response(compact_json(writer.response), media_type="application/json")


def _stream(writer: ResponseWriter, reply: Reply | ContextOverflowError) -> EventStream:
    async def events() -> AsyncGenerator[bytes, None]:
        yield writer.encode([writer.state("created"), writer.state("in_progress")])
        if isinstance(reply, ContextOverflowError):
            raise reply
        async for step in reply:
            if data := writer.encode(writer.step(step, reply)):
                yield data

    return EventStream(
        events(),
        # Codex's idle timer counts events, and a comment is none.
        heartbeat=lambda: writer.encode([writer.state("in_progress")]),
        on_error=lambda fault: writer.encode([writer.failed(fault)]),
    )
