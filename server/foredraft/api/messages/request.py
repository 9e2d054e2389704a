"""The body of `/v1/messages`, and the conversation that it holds."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from foredraft.api.openai.options import ReasoningFields
from foredraft.api.serving.fields import Body, GenerationFields, Items
from foredraft.chat import conversation as chat
from foredraft.chat.schema import dump_json
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar

_REMINDER = "<system-reminder>"
_MEDIA = ("image", "document")
# The kinds of block that each role's message shows to the model.
_READ = {
    "system": ("text",),
    "user": ("text", "search_result", "tool_result", *_MEDIA),
    "assistant": ("text", "thinking", "tool_use", "compaction"),
}

Tools = Mapping[str, chat.Tool]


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
    tool_name: str = ""

    def parts(self, param: str, tools: Tools) -> Iterator[str | chat.Image]:
        """Nothing for a block that is neither text nor media."""
        source = self.source if isinstance(self.source, dict) else {}
        if self.type == "text":
            yield self.text
        elif self.type == "tool_reference":
            tool = tools.get(self.tool_name)
            loaded = f"The tool {self.tool_name} can be called now."
            yield chat.definitions([tool]) if tool and tool.deferred else loaded
        elif self.type == "compaction":
            yield from self.inner_parts(param, tools)
        elif self.type == "search_result":
            yield "\n".join(str(line) for line in (self.title, self.source) if line)
            yield from self.inner_parts(param, tools)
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

    def inner_parts(self, param: str, tools: Tools) -> Iterator[str | chat.Image]:
        if isinstance(self.content, dict):
            yield dump_json(self.content)
            return
        for index, block in enumerate(_blocks(self.content or [])):
            where = f"{param}.content[{index}]"
            yield from list(block.parts(where, tools)) or [chat.Image("", where, kind=block.type)]


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]


class MessagesTool(Body):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_clients(self) -> bool:
        """A tool with a `type` of its own is one that Anthropic defines or runs."""
        return self.type in (None, "custom")


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Body):
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(GenerationFields, ReasoningFields):
    messages: Items[InputMessage] = Field(min_length=1)
    system: str | Items[ContentBlock] | None = None
    max_tokens: int | None = Field(None, ge=0, lt=2**63, description="0 only fills the cache.")
    stop_sequences: Items[str] | None = None
    tools: Items[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    output_config: OutputConfig | None = None
    mcp_servers: Any = Field(None, description="Left out: the server connects to nothing.")

    def conversation(self) -> chat.Conversation:
        tools = tuple(self._tools())
        by_name = {tool.name: tool for tool in tools}
        messages = [replace(each, param="system") for each in _system(_blocks(self.system or []))]
        for index, message in enumerate(self.messages):
            param = f"messages[{index}]"
            turns = _messages(message, f"{param}.content", by_name)
            messages += [replace(each, param=param) for each in turns]
        choice = self.tool_choice or MessagesToolChoice()
        choices: dict[str, chat.ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
        answer = None
        if self.output_config and self.output_config.format:
            schema = json.dumps(self.output_config.format.json_schema)
            answer = Grammar("json_schema", schema, "output_config.format")
        return chat.Conversation(
            messages=tuple(messages),
            tools=tools,
            tool_choice=choices.get(choice.type) or chat.NamedTool(choice.name),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_kwargs=self.template_kwargs(),
            response_format=answer,
            continue_last=self.messages[-1].role == "assistant",
            reasoning_budget=self.thinking_budget(),
            reasoning_is_opt_in=self.thinking is None and not self.reasoning_budget,
            omitted=tuple(self._omitted()),
        )

    def effort(self) -> str | None:
        """Anthropic's effort does not turn reasoning on, as OpenAI's does."""
        thinks = self.thinking.enabled is not False if isinstance(self.thinking, Body) else False
        return (thinks and self.output_config and self.output_config.effort) or super().effort()

    def _omitted(self) -> Iterator[chat.Omitted]:
        if self.mcp_servers:
            yield chat.Omitted("mcp_servers", "url")
        for index, tool in enumerate(self.tools or ()):
            if not tool.is_clients:
                yield chat.Omitted(f"tools[{index}]", tool.type or "")
        turns = [("system", "system", self.system or [])]
        turns += [
            (f"messages[{i}].content", m.role, m.content) for i, m in enumerate(self.messages)
        ]
        for param, role, content in turns:
            for index, block in enumerate(_blocks(content)):
                if block.type not in _READ[role]:
                    yield chat.Omitted(f"{param}[{index}]", block.type)

    def _tools(self) -> Iterator[chat.Tool]:
        # Anthropic's own search does not run here, so it would never load a deferred tool.
        can_load = not any((t.type or "").startswith("tool_search") for t in self.tools or ())
        for index, tool in enumerate(self.tools or ()):
            if tool.is_clients:
                if not tool.name:
                    raise InvalidRequestError("A tool needs a name.", f"tools[{index}].name")
                yield chat.Tool(
                    tool.name,
                    tool.description or "",
                    tool.input_schema or {},
                    bool(tool.strict),
                    f"tools[{index}].input_schema",
                    deferred=can_load and bool(tool.defer_loading),
                )


def _blocks(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock(type="text", text=content)] if isinstance(content, str) else content


def _system(blocks: list[ContentBlock]) -> Iterator[chat.Message]:
    if text := "\n\n".join(block.text for block in blocks if block.text):
        yield chat.Message("system", text)


def _messages(message: InputMessage, param: str, tools: Tools) -> list[chat.Message]:
    blocks = _blocks(message.content)
    if message.role == "system":
        return list(_system(blocks))
    read = _READ[message.role]
    located = [(each, f"{param}[{at}]") for at, each in enumerate(blocks) if each.type in read]
    parts = [part for block, where in located for part in block.parts(where, tools)]
    texts = [part for part in parts if isinstance(part, str)]
    if message.role == "assistant":
        calls = tuple(
            chat.ToolCall(block.id, block.name, dump_json(block.input or {}))
            for block in blocks
            if block.type == "tool_use"
        )
        reasoning = "".join(block.thinking for block in blocks)
        return [chat.Message("assistant", "".join(texts), reasoning, calls)]
    results = [
        _result(block, where, tools) for block, where in located if block.type == "tool_result"
    ]
    if results and texts == parts and all(text.lstrip().startswith(_REMINDER) for text in texts):
        # As a user's turn, a reminder would make templates drop the tool loop's reasoning.
        last = results.pop()
        return [*results, replace(last, content="\n\n".join((last.content, *texts)))]
    return [*results, chat.message_of("user", parts)]


def _result(block: ContentBlock, param: str, tools: Tools) -> chat.Message:
    parts = list(block.inner_parts(param, tools))
    if block.is_error:
        first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {first}")
    return chat.message_of("tool", parts, tool_call_id=block.tool_use_id)
