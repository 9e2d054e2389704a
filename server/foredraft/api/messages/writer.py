"""A reply as Anthropic's events, and as the message that they add up to."""

from collections.abc import Iterator
from typing import Any

from foredraft.api.serving.figures import figures, prompt_progress
from foredraft.api.serving.reply import Reply, ReplyStep
from foredraft.chat.reply import (
    Block,
    BlockWriter,
    CallStart,
    ContentText,
    JsonEvent,
    ReasoningText,
)
from foredraft.chat.schema import dump_json, load_arguments

# Clients keep a thinking block only if it is signed. Nothing here checks the signature.
_SIGNATURE = "unsigned"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    ReasoningText: ("thinking_delta", "thinking"),
    ContentText: ("text_delta", "text"),
    CallStart: ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self._reply = reply
        self._ending: dict[str, Any] = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> JsonEvent:
        usage = {"input_tokens": self._reply.prompt_tokens, "output_tokens": 0}
        return {"type": "message_start", "message": {**self._head(), "content": [], "usage": usage}}

    def step(self, step: ReplyStep) -> Iterator[JsonEvent]:
        if step.progress:
            yield {"type": "ping", "prompt_progress": prompt_progress(step.progress)}
        yield from self.write(step.parts)
        if step.finish is None:
            return
        yield from self.close_last()
        self._ending = {"stop_reason": _STOP_REASONS[step.finish], "stop_sequence": None}
        if step.finish == "stop" and step.stop:
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": step.stop}
        limit = self._reply.max_tokens
        if step.finish == "length" and (
            limit is None or self._reply.stats.completion_tokens < limit
        ):
            self._ending["stop_reason"] = "model_context_window_exceeded"
        measured = figures(self._reply.stats)
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage(), **measured}
        # The figures go with the usage, and on the last event as in the other dialects.
        yield {"type": "message_stop", **measured}

    def whole(self) -> dict[str, Any]:
        content = [_content(block, block.text) for block in self.blocks]
        measured = figures(self._reply.stats)
        return {**self._head(), "content": content, "usage": self._usage(), **measured}

    def opened(self, block: Block) -> Iterator[JsonEvent]:
        empty = _content(block, "")
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grew(self, block: Block, text: str) -> Iterator[JsonEvent]:
        kind, key = _DELTAS[type(block.first)]
        if isinstance(block.first, CallStart) and not block.first.is_json:
            # Anthropic's clients raise on input that is not JSON, which would end the agent's run.
            text = dump_json(load_arguments(text))
        yield _delta(block, {"type": kind, key: text})

    def closed(self, block: Block) -> Iterator[JsonEvent]:
        if isinstance(block.first, ReasoningText):
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _head(self) -> dict[str, Any]:
        return {
            "id": f"msg_{self._reply.id}",
            "type": "message",
            "role": "assistant",
            "model": self._reply.model,
            **self._ending,
        }

    def _usage(self) -> dict[str, Any]:
        """Unlike OpenAI's count, `input_tokens` leaves out what came from the cache."""
        summary = self._reply.stats
        return {
            "input_tokens": summary.prompt_tokens - summary.cached_tokens,
            "cache_read_input_tokens": summary.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": summary.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._reply.reasoning_tokens},
        }


def _delta(block: Block, delta: dict[str, str]) -> JsonEvent:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block, text: str) -> dict[str, Any]:
    match block.first:
        case CallStart(id=call_id, name=name):
            return {"type": "tool_use", "id": call_id, "name": name, "input": load_arguments(text)}
        case ReasoningText():
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}
