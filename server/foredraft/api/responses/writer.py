"""A reply as the Responses dialect's events, and as the response that they add up to."""

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from foredraft.api.http.faults import Fault
from foredraft.api.http.sse import event
from foredraft.api.responses.items import SUMMARY_PREFIX
from foredraft.api.responses.request import ResponsesRequest
from foredraft.api.responses.tools import OfferedTool
from foredraft.api.serving.figures import figures, prompt_progress
from foredraft.api.serving.reply import Reply, ReplyStep
from foredraft.api.serving.text_tools import arguments_as_text
from foredraft.chat.reply import (
    Block,
    BlockWriter,
    CallStart,
    ContentText,
    JsonEvent,
    ReasoningText,
    ReplyPart,
)
from foredraft.chat.schema import load_arguments
from foredraft.contracts.errors import ModelFailedError

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}


class ResponseWriter(BlockWriter):
    """Exists before its reply does, since an overflow is streamed as a failed response."""

    def __init__(
        self, call_id: str, body: ResponsesRequest, tools: Mapping[str, OfferedTool]
    ) -> None:
        super().__init__()
        self._id = call_id
        self._tools = tools
        self._sequence = count()
        self._status = "completed"
        self._items: list[dict[str, Any]] = []
        given = body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        self.response: dict[str, Any] = {
            "id": f"resp_{call_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": body.previous_response_id,
            "store": body.store is not False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tool_choice": given.get("tool_choice") or "auto",
            "tools": given.get("tools") or [],
        }

    def encode(self, events: Iterable[JsonEvent]) -> bytes:
        return b"".join(
            event({**each, "sequence_number": next(self._sequence)}, each["type"])
            for each in events
        )

    def state(self, name: str) -> JsonEvent:
        return {"type": f"response.{name}", "response": self.response}

    def failed(self, fault: Fault) -> JsonEvent:
        error = {"code": fault.code, "message": fault.message}
        self.response.update(status="failed", error=error, output=self._items)
        return self.state("failed")

    def step(self, step: ReplyStep, reply: Reply) -> Iterator[JsonEvent]:
        if step.progress:
            yield self.state("in_progress") | {"prompt_progress": prompt_progress(step.progress)}
        yield from self.write(step.parts)
        if step.finish is None:
            return
        if step.finish == "length":
            self._status = "incomplete"
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield from self.close_last()
        summary = reply.stats
        cache = {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": summary.prompt_tokens,
            "input_tokens_details": cache,
            "output_tokens": summary.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": summary.prompt_tokens + summary.completion_tokens,
        }
        self.response.update(figures(summary), status=self._status, output=self._items, usage=usage)
        yield self.state(self._status)

    def opened(self, block: Block) -> Iterator[JsonEvent]:
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not isinstance(block.first, CallStart):
            yield self._event(block, "content_part.added", part=_part(block, ""))

    def grew(self, block: Block, text: str) -> Iterator[JsonEvent]:
        if isinstance(block.first, ReasoningText):
            yield self._event(block, "reasoning_text.delta", delta=text)
        elif not isinstance(block.first, CallStart):
            yield self._event(block, "output_text.delta", delta=text, logprobs=[])
        elif self._type(block) == "function_call":
            yield self._event(block, "function_call_arguments.delta", delta=text)

    def closed(self, block: Block) -> Iterator[JsonEvent]:
        item = self._item(block, self._status)
        self._items.append(item)
        match item["type"]:
            case "reasoning":
                yield self._event(block, "reasoning_text.done", text=block.text)
            case "message":
                yield self._event(block, "output_text.done", text=block.text, logprobs=[])
            case "function_call":
                done = {"name": item["name"], "arguments": block.text}
                yield self._event(block, "function_call_arguments.done", **done)
            case "custom_tool_call":
                yield self._event(block, "custom_tool_call_input.delta", delta=item["input"])
                yield self._event(block, "custom_tool_call_input.done", input=item["input"])
        if "content" in item:
            yield self._event(block, "content_part.done", part=item["content"][0])
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _event(self, block: Block, kind: str, /, **fields: Any) -> JsonEvent:
        if not isinstance(block.first, CallStart):
            fields["content_index"] = 0
        where = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": f"response.{kind}", **where, **fields}

    def _type(self, block: Block) -> str:
        """A tool that was not offered is a function, which the client then refuses."""
        if not isinstance(block.first, CallStart):
            return "reasoning" if isinstance(block.first, ReasoningText) else "message"
        tool = self._tools.get(block.first.name)
        return tool.call_type if tool else "function_call"

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._type(block)]}_{self._id}_{block.index}"

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        kind, text = self._type(block), block.text
        item: dict[str, Any] = {"type": kind, "id": self._item_id(block), "status": status}
        if not isinstance(block.first, CallStart):
            item["content"] = [_part(block, text)] if text else []
            return {**item, "summary": []} if kind == "reasoning" else {**item, "role": "assistant"}
        item["call_id"] = block.first.id
        if kind == "tool_search_call":
            return item | {"execution": "client", "arguments": load_arguments(text)}
        tool = self._tools.get(block.first.name)
        item["name"] = tool.name if tool else block.first.name
        item |= {"namespace": tool.namespace} if tool and tool.namespace else {}
        if kind == "custom_tool_call":
            return item | {"input": arguments_as_text(text)}
        return item | {"arguments": text}


class CompactionWriter(ResponseWriter):
    """The reply's text is the response's only item, which the client sends for its history."""

    def __init__(
        self, call_id: str, body: ResponsesRequest, tools: Mapping[str, OfferedTool]
    ) -> None:
        super().__init__(call_id, body, tools)
        self._summary: list[str] = []

    def write(self, parts: Iterable[ReplyPart]) -> Iterator[JsonEvent]:
        self._summary += (part.text for part in parts if isinstance(part, ContentText))
        yield from ()

    def close_last(self) -> Iterator[JsonEvent]:
        summary = "".join(self._summary).strip()
        if not summary:
            # The client would drop its history for an empty one.
            raise ModelFailedError("The model wrote no summary of the conversation. Try again.")
        content = SUMMARY_PREFIX + summary
        item = {"type": "compaction", "id": f"cmp_{self._id}_0", "encrypted_content": content}
        self._items.append(item)
        for name in ("added", "done"):
            yield {"type": f"response.output_item.{name}", "output_index": 0, "item": item}


def _part(block: Block, text: str) -> dict[str, Any]:
    if isinstance(block.first, ReasoningText):
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
