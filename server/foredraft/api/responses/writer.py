"""A reply as the Responses dialect's events, and as the response that they add up to."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, count
from typing import Any

from foredraft.api.faults import Fault
from foredraft.api.figures import figures, prompt_progress
from foredraft.api.reply import Reply, ReplyStep
from foredraft.api.responses.request import ResponsesRequest
from foredraft.api.responses.tools import OfferedTool
from foredraft.api.sse import event
from foredraft.api.text_tools import arguments_as_text
from foredraft.chat.blocks import Block, BlockWriter, JsonEvent
from foredraft.chat.reply import CallStart, ReasoningText


class ResponseWriter(BlockWriter):
    """Exists before its reply does, since an overflow is streamed as a failed response."""

    def __init__(
        self, call_id: str, body: ResponsesRequest, tools: Mapping[str, OfferedTool]
    ) -> None:
        super().__init__()
        self._id = call_id
        self._tools = tools
        self._sequence = count()
        self._pieces: list[bytes] = []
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
        self._pieces += (reply.pieces[token.id] for token in step.tokens)
        if step.progress:
            yield self.state("in_progress") | {"prompt_progress": prompt_progress(step.progress)}
        yield from self.write(step.parts)
        if step.finish is None:
            return
        if step.finish == "length":
            self._status = "incomplete"
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield from self.close_last()
        summary = reply.summary
        cache = {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": summary.prompt_tokens,
            "input_tokens_details": cache,
            "output_tokens": summary.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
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
        elif not self._tools[block.first.name].takes_text:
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
            case _:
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

    def _item_id(self, block: Block) -> str:
        prefix = "rs" if isinstance(block.first, ReasoningText) else "msg"
        if isinstance(block.first, CallStart):
            prefix = "ctc" if self._tools[block.first.name].takes_text else "fc"
        return f"{prefix}_{self._id}_{block.index}"

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item, text = {"id": self._item_id(block), "status": status}, block.text
        if isinstance(block.first, CallStart):
            tool = self._tools[block.first.name]
            item |= {"call_id": block.first.id, "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.takes_text:
                return {"type": "custom_tool_call", **item, "input": arguments_as_text(text)}
            return {"type": "function_call", **item, "arguments": text}
        content = [_part(block, text)] if text else []
        if isinstance(block.first, ReasoningText):
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _reasoning_tokens(self) -> int:
        """The tokens up to the end of the reasoning that opens the reply."""
        if not self.blocks or not isinstance(self.blocks[0].first, ReasoningText):
            return 0
        reasoning = self.blocks[0].text.encode()
        end = max(b"".join(self._pieces).find(reasoning), 0) + len(reasoning)
        ends = list(accumulate(map(len, self._pieces)))
        return min(bisect_left(ends, end) + 1, len(ends))


def _part(block: Block, text: str) -> dict[str, Any]:
    if isinstance(block.first, ReasoningText):
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
