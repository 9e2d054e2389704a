"""The body of `/v1/messages`, and the conversation that it holds."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from foredraft.api.fields import Body, Count, GenerationFields, Items
from foredraft.chat import conversation as chat
from foredraft.chat.schema import dump_json
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar

# Claude Code's first system block. It differs in each request, which would ruin the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_REMINDER = "<system-reminder>"
_MEDIA = ("image", "document")


class ContentBlock(Body):
    """One shape for every kind of block, so that a kind unknown here is passed over."""

    type: str = Field(max_length=64)
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | Items[ContentBlock] | dict[str, Any] | None" = None
    is_error: bool | None = None
    source: Any = None
    title: str | None = None

    def parts(self, param: str) -> Iterator[str | chat.Image]:
        """Nothing for a block that is neither text nor media."""
        source = self.source if isinstance(self.source, dict) else {}
        if self.type == "text":
            yield self.text
        elif self.type == "search_result":
            yield "\n".join(str(line) for line in (self.title, self.source) if line)
            yield from self.inner_parts(param)
        elif self.type == "document" and source.get("type") == "text":
            yield str(source.get("data", ""))
        elif self.type == "document" and source.get("type") == "content":
            given = source.get("content")
            for each in given if isinstance(given, list) else [{"text": given}]:
                has_text = isinstance(each, dict) and "text" in each
                yield str(each["text"]) if has_text else chat.Image("", param, kind="document")
        elif self.type in _MEDIA:
            data = source.get("data") or source.get("url")
            yield chat.Image(data if isinstance(data, str) else "", param, kind=self.type)

    def inner_parts(self, param: str) -> Iterator[str | chat.Image]:
        if isinstance(self.content, dict):
            yield dump_json(self.content)
            return
        for index, block in enumerate(_blocks(self.content or [])):
            where = f"{param}.content[{index}]"
            yield from list(block.parts(where)) or [chat.Image("", where, kind=block.type)]


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]


class MessagesTool(Body):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: str
    budget_tokens: Count | None = None


class OutputFormat(Body):
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(GenerationFields):
    messages: Items[InputMessage] = Field(min_length=1)
    system: str | Items[ContentBlock] | None = None
    max_tokens: int | None = Field(None, ge=0, lt=2**63, description="0 only fills the cache.")
    stop_sequences: Items[str] | None = None
    tools: Items[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self) -> chat.Conversation:
        messages = list(_system(_blocks(self.system or [])))
        for index, message in enumerate(self.messages):
            messages += _messages(message, f"messages[{index}].content")
        choice = self.tool_choice or MessagesToolChoice()
        choices: dict[str, chat.ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
        answer = None
        if self.output_config and self.output_config.format:
            schema = json.dumps(self.output_config.format.json_schema)
            answer = Grammar("json_schema", schema, "output_config.format")
        return chat.Conversation(
            messages=tuple(messages),
            tools=tuple(self._tools()),
            tool_choice=choices.get(choice.type) or chat.NamedTool(choice.name),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_kwargs={**self._thinking_kwargs(), **(self.chat_template_kwargs or {})},
            response_format=answer,
            continue_last=self.messages[-1].role == "assistant",
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def _tools(self) -> Iterator[chat.Tool]:
        """A tool with a `type` of its own is one that Anthropic defines or runs."""
        for index, tool in enumerate(self.tools or ()):
            if tool.type in (None, "custom"):
                if not tool.name:
                    raise InvalidRequestError("A tool needs a name.", f"tools[{index}].name")
                yield chat.Tool(
                    tool.name,
                    tool.description or "",
                    tool.input_schema or {},
                    bool(tool.strict),
                    f"tools[{index}].input_schema",
                )

    def _thinking_kwargs(self) -> dict[str, Any]:
        if self.thinking is None:
            return {}
        if self.thinking.type == "disabled":
            return {"enable_thinking": False}
        kwargs: dict[str, Any] = {}
        if self.thinking.type == "enabled":
            kwargs["enable_thinking"] = True
        if self.output_config and self.output_config.effort:
            kwargs["reasoning_effort"] = self.output_config.effort
        return kwargs


def _blocks(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock(type="text", text=content)] if isinstance(content, str) else content


def _system(blocks: list[ContentBlock]) -> Iterator[chat.Message]:
    texts = [
        # A proxy may have joined the blocks, so only the header's own line goes.
        block.text.partition("\n")[2].lstrip()
        if block.text.startswith(_BILLING_HEADER)
        else block.text
        for block in blocks
    ]
    if text := "\n\n".join(filter(None, texts)):
        yield chat.Message("system", text)


def _messages(message: InputMessage, param: str) -> list[chat.Message]:
    blocks = _blocks(message.content)
    if message.role == "system":
        return list(_system(blocks))
    located = [(block, f"{param}[{index}]") for index, block in enumerate(blocks)]
    parts = [part for block, where in located for part in block.parts(where)]
    texts = [part for part in parts if isinstance(part, str)]
    if message.role == "assistant":
        calls = tuple(
            chat.ToolCall(block.id, block.name, dump_json(block.input or {}))
            for block in blocks
            if block.type == "tool_use"
        )
        reasoning = "".join(block.thinking for block in blocks)
        return [chat.Message("assistant", "".join(texts), reasoning, calls)]
    results = [_result(block, where) for block, where in located if block.type == "tool_result"]
    if results and texts == parts and all(text.lstrip().startswith(_REMINDER) for text in texts):
        # As a user's turn, a reminder would make templates drop the tool loop's reasoning.
        last = results.pop()
        return [*results, replace(last, content="\n\n".join((last.content, *texts)))]
    return [*results, chat.message_of("user", parts)]


def _result(block: ContentBlock, param: str) -> chat.Message:
    parts = list(block.inner_parts(param))
    if block.is_error:
        first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {first}")
    return chat.message_of("tool", parts, tool_call_id=block.tool_use_id)
