"""POST /v1/chat/completions."""

from collections.abc import Sequence
from itertools import starmap

from fastapi import APIRouter, Request, Response

from foredraft.api.http.sse import EventStream, compact_json
from foredraft.api.openai import response
from foredraft.api.openai.chat_request import ChatCompletionRequest
from foredraft.api.openai.logprobs import LogprobsFormatter
from foredraft.api.serving.chat import start_reply
from foredraft.api.serving.fields import Json
from foredraft.api.serving.reply import Reply, ReplyStep, WholeChoice
from foredraft.api.serving.text_tools import arguments_as_text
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
        head = response.header(reply, "chatcmpl", "chat.completion")
        wholes = starmap(choices.whole, enumerate(await reply.collect()))
        return response.whole(reply, head | once, wholes)
    head = response.header(reply, "chatcmpl", "chat.completion.chunk")
    opening: list[Json] = [{"choices": [choices.opening(i)]} for i in range(reply.choices)]
    opening[0] |= once
    return EventStream(
        response.chunks(reply, head, opening, choices.step, include_usage=body.includes_usage)
    )


class _Choices:
    def __init__(self, reply: Reply, body: ChatCompletionRequest) -> None:
        self._logprobs = bool(body.logprobs)
        self._sources = bool(body.token_sources)
        self._ids = bool(body.return_token_ids)
        self._formatters = [LogprobsFormatter(reply.pieces) for _ in range(reply.choices)]
        self._text_tools = body.text_tools()
        # By choice: a call to a custom tool, whose text is known only once its JSON is whole.
        self._held: dict[int, list[ReplyPart]] = {}

    def opening(self, index: int) -> Json:
        return self._choice(index, "delta", {"role": "assistant", "content": ""}, (), None)

    def step(self, step: ReplyStep) -> Json | bytes | None:
        index, parts, tokens, finish = step.choice, step.parts, step.tokens, step.finish
        if self._text_tools:
            parts = self._whole_text_calls(step)
        if not (finish or step.progress or self._logprobs or self._sources or self._ids):
            if not parts:
                return None
            if len(parts) == 1 and isinstance(parts[0], ContentText):
                # Nearly every step ends here, on caches that the model's pass has just emptied.
                return (_CONTENT_CHOICE % (index, compact_json(parts[0].text))).encode()
        return self._choice(index, "delta", self._delta(parts), tokens, finish)

    def whole(self, index: int, choice: WholeChoice) -> Json:
        said = choice.message
        content = said.content or (None if said.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if said.reasoning:
            message["reasoning_content"] = said.reasoning
        if said.tool_calls:
            message["tool_calls"] = [
                self._call(call.id, call.name, call.arguments) for call in said.tool_calls
            ]
        return self._choice(index, "message", message, choice.tokens, choice.finish)

    def _choice(
        self, index: int, key: str, said: Json, tokens: Sequence[Token], finish: str | None
    ) -> Json:
        choice: Json = {"index": index, key: said, "logprobs": None, "finish_reason": finish}
        if self._logprobs and (tokens or key == "message"):
            choice["logprobs"] = self._formatters[index].chat_logprobs(tokens)
        if self._sources:
            choice["token_sources"] = self._formatters[index].sources(tokens)
        if self._ids:
            choice["token_ids"] = [token.id for token in tokens]
        return choice

    def _whole_text_calls(self, step: ReplyStep) -> list[ReplyPart]:
        ready: list[ReplyPart] = []
        for part in step.parts:
            if isinstance(part, CallStart):
                ready += self._held.pop(step.choice, [])
                if part.name in self._text_tools:
                    self._held[step.choice] = []
            self._held.get(step.choice, ready).append(part)
        return ready + self._held.pop(step.choice, []) if step.finish else ready

    def _delta(self, parts: Sequence[ReplyPart]) -> Json:
        delta: Json = {}
        # Clients expect each index once in a chunk.
        starts: dict[int, CallStart] = {}
        arguments: dict[int, str] = {}
        for part in parts:
            match part:
                case ContentText():
                    delta["content"] = delta.get("content", "") + part.text
                case ReasoningText():
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + part.text
                case CallStart():
                    starts[part.index], arguments[part.index] = part, ""
                case CallArguments():
                    arguments[part.index] = arguments.get(part.index, "") + part.text
        for index, text in arguments.items():
            start = starts.get(index)
            call = (
                self._call(start.id, start.name, text)
                if start
                else {"function": {"arguments": text}}
            )
            delta.setdefault("tool_calls", []).append({"index": index, **call})
        return delta

    def _call(self, call_id: str, name: str, arguments: str) -> Json:
        if name in self._text_tools:
            custom = {"name": name, "input": arguments_as_text(arguments)}
            return {"id": call_id, "type": "custom", "custom": custom}
        function = {"name": name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}
