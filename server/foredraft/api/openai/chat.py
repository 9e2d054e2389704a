"""POST /v1/chat/completions."""

from collections.abc import Sequence

from fastapi import APIRouter, Request, Response

from foredraft.api.conversing import start_reply
from foredraft.api.openai import envelope
from foredraft.api.openai.chat_request import ChatCompletionRequest
from foredraft.api.openai.envelope import Json
from foredraft.api.openai.token_details import TokenDetails
from foredraft.api.reply import Reply, ReplyStep, WholeChoice
from foredraft.api.sse import EventStream, compact_json
from foredraft.chat.reply import CallArguments, CallStart, ContentText, ReasoningText, ReplyPart
from foredraft.contracts.events import Token

router = APIRouter(tags=["OpenAI"])

_CONTENT_CHOICE = '{"index":%d,"delta":{"content":%s},"logprobs":null,"finish_reason":null}'


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request, body: ChatCompletionRequest) -> Response:
    reply = await start_reply(request, body, body.conversation(), body.reply_options())
    choices = _Choices(reply, body)
    once = {"prompt_token_ids": reply.prompts[0].tokens} if body.return_token_ids else {}
    if not body.stream:
        head = envelope.header(reply, "chatcmpl", "chat.completion")
        wholes = [choices.whole(index, each) for index, each in enumerate(await reply.collect())]
        return envelope.whole(reply, head | once, wholes)
    head = envelope.header(reply, "chatcmpl", "chat.completion.chunk")
    opening: list[Json] = [{"choices": [choices.opening(i)]} for i in range(reply.choices)]
    opening[0] |= once
    return EventStream(
        envelope.chunks(reply, head, opening, choices.step, include_usage=body.includes_usage)
    )


class _Choices:
    def __init__(self, reply: Reply, body: ChatCompletionRequest) -> None:
        self._logprobs = bool(body.logprobs)
        self._sources = bool(body.token_sources)
        self._ids = bool(body.return_token_ids)
        self._details = [TokenDetails(reply.pieces) for _ in range(reply.choices)]

    def opening(self, index: int) -> Json:
        return self._choice(index, "delta", {"role": "assistant", "content": ""}, (), None)

    def step(self, step: ReplyStep) -> str | None:
        index, parts, tokens, finish, _ = step
        if not (finish or self._logprobs or self._sources or self._ids):
            if not parts:
                return None
            if len(parts) == 1 and isinstance(parts[0], ContentText):
                # Nearly every step ends here, on caches that the model's pass has just emptied.
                return _CONTENT_CHOICE % (index, compact_json(parts[0].text))
        return compact_json(self._choice(index, "delta", _delta(parts), tokens, finish))

    def whole(self, index: int, choice: WholeChoice) -> Json:
        said = choice.message
        content = said.content or (None if said.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if said.reasoning:
            message["reasoning_content"] = said.reasoning
        if said.tool_calls:
            message["tool_calls"] = [
                _call(call.id, call.name, call.arguments) for call in said.tool_calls
            ]
        return self._choice(index, "message", message, choice.tokens, choice.finish)

    def _choice(
        self, index: int, key: str, said: Json, tokens: Sequence[Token], finish: str | None
    ) -> Json:
        choice: Json = {"index": index, key: said, "logprobs": None, "finish_reason": finish}
        if self._logprobs and (tokens or key == "message"):
            choice["logprobs"] = self._details[index].chat_logprobs(tokens)
        if self._sources:
            choice["token_sources"] = self._details[index].sources(tokens)
        if self._ids:
            choice["token_ids"] = [token.id for token in tokens]
        return choice


def _delta(parts: Sequence[ReplyPart]) -> Json:
    delta: Json = {}
    for part in parts:
        match part:
            case ContentText():
                delta["content"] = delta.get("content", "") + part.text
            case ReasoningText():
                delta["reasoning_content"] = delta.get("reasoning_content", "") + part.text
            case CallStart():
                call = {"index": part.index, **_call(part.id, part.name, "")}
                delta.setdefault("tool_calls", []).append(call)
            case CallArguments():
                # Clients expect each index once in a chunk.
                calls = delta.setdefault("tool_calls", [])
                if not calls or calls[-1]["index"] != part.index:
                    calls.append({"index": part.index, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += part.text
    return delta


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
