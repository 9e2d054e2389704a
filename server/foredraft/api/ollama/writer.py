"""A reply as Ollama's objects: one, or a line for each step."""

import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

from starlette.responses import Response

from foredraft.api.http.faults import ollama_error
from foredraft.api.http.sse import EventStream, json_pieces, json_response
from foredraft.api.ollama.request import OllamaChatRequest, OllamaFields, OllamaGenerateRequest
from foredraft.api.openai.logprobs import LogprobsFormatter
from foredraft.api.serving.fields import Json, ignored_settings
from foredraft.api.serving.figures import figures
from foredraft.api.serving.reply import Reply
from foredraft.chat.conversation import ToolCall
from foredraft.chat.reply import CallArguments, CallStart, ReasoningText, assemble
from foredraft.chat.schema import load_arguments
from foredraft.contracts.events import Token


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def json_lines(objects: AsyncGenerator[Json, None], heartbeat: Callable[[], Json]) -> Response:
    def line(value: Json) -> bytes:
        return b"".join(json_pieces(value, after="\n"))

    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(objects):
            async for each in objects:
                yield line(each)

    return EventStream(
        lines(),
        heartbeat=lambda: line(heartbeat()),
        on_error=lambda fault: line(ollama_error(fault)),
        media_type="application/x-ndjson",
    )


class Writer:
    def __init__(self, body: OllamaFields) -> None:
        self._body = body
        self._began = time.monotonic()
        options = body.options
        # For the last object: settings that had no effect, and what was dropped from the prompt.
        self.ignored = ignored_settings(options.model_extra if options else None)
        self.dropped: Json = {}

    def without_reply(self, reason: str) -> Response:
        """The answer to a request that only loads or unloads."""
        return json_response(self._object() | {"done": True, "done_reason": reason})

    async def respond(self, reply: Reply) -> Response:
        if self._body.streams:
            return json_lines(self._lines(reply), self._object)
        (choice,) = await reply.collect()
        said = choice.message
        whole = self._object(said.content, said.reasoning, said.tool_calls)
        whole |= self._logprobs(reply, choice.tokens)
        return json_response(whole | self._end(reply, choice.finish, choice.tokens))

    async def _lines(self, reply: Reply) -> AsyncGenerator[Json, None]:
        """A call's arguments are an object, so calls are sent whole, before the last line."""
        call_parts: list[CallStart | CallArguments] = []
        tokens: list[Token] = []
        async for step in reply:
            tokens += step.tokens
            thinking = "".join([p.text for p in step.parts if isinstance(p, ReasoningText)])
            call_parts += [p for p in step.parts if isinstance(p, CallStart | CallArguments)]
            logprobs = self._logprobs(reply, step.tokens)
            if (content := step.content) or thinking or logprobs:
                yield self._object(content, thinking) | logprobs
            if step.finish:
                if call_parts:
                    yield self._object(calls=assemble(call_parts).tool_calls)
                yield self._object() | self._end(reply, step.finish, tokens)

    def _object(
        self, content: str = "", thinking: str = "", calls: Sequence[ToolCall] = ()
    ) -> Json:
        head = {"model": self._body.model, "created_at": timestamp(time.time())}
        said: Json = {"thinking": thinking} if thinking else {}
        if not isinstance(self._body, OllamaChatRequest):
            return head | {"response": content, **said, "done": False}
        for index, call in enumerate(calls):
            function = {"index": index, "name": call.name}
            function["arguments"] = load_arguments(call.arguments)
            said.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return head | {"message": {"role": "assistant", "content": content, **said}, "done": False}

    def _logprobs(self, reply: Reply, tokens: Sequence[Token]) -> Json:
        if not (self._body.logprobs and tokens):
            return {}
        return {"logprobs": LogprobsFormatter(reply.pieces).chat_logprobs(tokens)["content"]}

    def _end(self, reply: Reply, finish: str, tokens: Sequence[Token]) -> Json:
        stats, body = reply.stats, self._body
        extra: Json = {"ignored": self.ignored} if self.ignored else {}
        if isinstance(body, OllamaGenerateRequest) and body.is_templated:
            extra["context"] = [*reply.prompts[0].tokens, *(token.id for token in tokens)]
        return {
            "done": True,
            "done_reason": "length" if finish == "length" else "stop",
            "total_duration": nanoseconds(time.monotonic() - self._began),
            "load_duration": nanoseconds(stats.queue_seconds),
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_duration": nanoseconds(stats.prefill_seconds),
            "eval_count": stats.completion_tokens,
            "eval_duration": nanoseconds(stats.decode_seconds),
            **figures(stats),
            **self.dropped,
            **extra,
        }
