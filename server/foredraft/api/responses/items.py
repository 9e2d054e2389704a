"""The dialect's input items, and the messages that a model sees of them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from pydantic import Field, model_validator

from foredraft.api.responses.tools import TOOL_SEARCH, ResponsesTool, flat_name, offer
from foredraft.api.serving.fields import Body, Items
from foredraft.api.serving.text_tools import text_as_arguments
from foredraft.chat import conversation as chat
from foredraft.contracts.errors import InvalidRequestError

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_SUMMARIES = ("compaction", "compaction_summary", "context_compaction")
_MESSAGES = ("message", "agent_message")
_WITH_TOOLS = ("additional_tools", "tool_search_output")
_SHOWN = (*_CALLS, *_OUTPUTS, *_SUMMARIES, *_MESSAGES, *_WITH_TOOLS, "reasoning")
TRIGGER = "compaction_trigger"
# Clients store a compaction, so its text begins with the version of its format.
SUMMARY_PREFIX = "foredraft-summary-1:"
# Codex calls one agent's text to another encrypted, but only OpenAI makes it a Fernet token.
_CIPHERTEXT = re.compile(r"gAAAAA[\w=-]{60,}")
_UNREADABLE = "another service encrypted it"


class ItemPart(Body):
    type: str = Field("", max_length=64)
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | dict[str, Any] | None = None

    def content(self, param: str, omitted: list[chat.Omitted]) -> str | chat.Image:
        if _CIPHERTEXT.fullmatch(self.encrypted_content or ""):
            omitted.append(chat.Omitted(param, self.type))
            return chat.placeholder("text", _UNREADABLE)
        for text in (self.text, self.refusal, self.encrypted_content):
            if text is not None:
                return text
        url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        return chat.Image(url if isinstance(url, str) else "", param, kind=self.type)


class InputItem(Body):
    """One shape for every kind of item, so that a kind unknown here is no error."""

    type: str = "message"
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Items[ItemPart] | None = None
    summary: Items[ItemPart] | None = None
    encrypted_content: str | None = None
    author: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | Items[ItemPart] | dict[str, Any] | None = None
    tools: Items[ResponsesTool] | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_the_type_if_unknown(cls, given: Any) -> Any:
        """Its fields may have these names and other shapes."""
        if isinstance(given, dict) and given.get("type", "message") not in _SHOWN:
            return {"type": given["type"], "id": given.get("id")}
        return given

    @property
    def is_assistants(self) -> bool:
        is_reply = self.type == "message" and self.role == "assistant"
        return is_reply or self.type in ("reasoning", *_CALLS)

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    @property
    def adds_tools(self) -> bool:
        return self.type in _WITH_TOOLS


# Each with the request field that an error should name.
Located = Sequence[tuple[InputItem, str]]


def messages_of(items: Located, omitted: list[chat.Omitted]) -> Iterator[chat.Message]:
    """The items of one turn of the assistant are one message, as the model wrote them."""
    shown = []
    for item, param in _compacted(items):
        if item.type in _SHOWN:
            shown.append((item, param))
        else:
            omitted.append(chat.Omitted(param, item.type))
    for is_assistants, group in groupby(shown, lambda pair: pair[0].is_assistants):
        if is_assistants:
            yield _assistant_message(list(group), omitted)
        else:
            yield from (
                replace(_message(item, param, omitted), param=param) for item, param in group
            )


def _compacted(items: Located) -> Located:
    """A stored history holds what a compaction stands for. Of that, only the requests stay."""
    for index in reversed(range(len(items) - 1)):
        if items[index][0].type == TRIGGER and items[index + 1][0].type in _SUMMARIES:
            asked = [
                (item, param)
                for item, param in items[:index]
                if item.type in (*_MESSAGES, "additional_tools") and not item.is_assistants
            ]
            return [*asked, *items[index + 1 :]]
    return items


def _message(item: InputItem, param: str, omitted: list[chat.Omitted]) -> chat.Message:
    if item.type in _OUTPUTS:
        output = json.dumps(item.output) if isinstance(item.output, dict) else item.output
        parts = _parts(output, f"{param}.output", omitted)
        return chat.message_of("tool", parts, tool_call_id=item.call_id)
    if item.type == "tool_search_output":
        return chat.Message("tool", _definitions(item, param), tool_call_id=item.call_id)
    if item.type == "additional_tools":
        return chat.Message("developer", _definitions(item, param))
    if item.type in _SUMMARIES:
        return chat.Message("user", _summary(item, param, omitted))
    parts = _parts(item.content, f"{param}.content", omitted)
    if item.type == "agent_message":
        sender = [f"A message from the agent {item.author}:"] if item.author else []
        return chat.message_of("user", [*sender, *parts])
    if item.role is None:
        raise InvalidRequestError(f"'{param}.role' is required.", f"{param}.role")
    return chat.message_of(item.role, parts)


def _definitions(item: InputItem, param: str) -> str:
    offered = offer(item.tools or (), f"{param}.tools", [])
    return chat.definitions(tool.function for tool in offered.values())


def _summary(item: InputItem, param: str, omitted: list[chat.Omitted]) -> str:
    before, _, summary = (item.encrypted_content or "").partition(SUMMARY_PREFIX)
    if before or not summary:
        omitted.append(chat.Omitted(param, item.type))
        summary = chat.placeholder("summary", _UNREADABLE)
    return f"Your earlier turns were replaced by this summary. Go on from it.\n\n{summary}"


def _assistant_message(items: Located, omitted: list[chat.Omitted]) -> chat.Message:
    content, reasoning, calls = [], [], []
    for item, param in items:
        if item.type in _CALLS:
            calls.append(_call(item))
        elif item.type == "reasoning":
            reasoning.append(_text(item.content or item.summary, param, omitted))
            if item.encrypted_content and not reasoning[-1]:
                omitted.append(chat.Omitted(param, item.type))
        else:
            content.append(_text(item.content, param, omitted))
    text, thought = "".join(content), "".join(reasoning)
    return chat.Message("assistant", text, thought, tuple(calls), param=items[0][1])


def _call(item: InputItem) -> chat.ToolCall:
    arguments = item.arguments or ""
    if item.type == "custom_tool_call":
        arguments = text_as_arguments(item.input or "")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    name = TOOL_SEARCH if item.type == "tool_search_call" else item.name or ""
    return chat.ToolCall(item.call_id or "", flat_name(name, item.namespace), text)


def _parts(
    content: str | list[ItemPart] | None, param: str, omitted: list[chat.Omitted]
) -> list[str | chat.Image]:
    if not isinstance(content, list):
        return [content or ""]
    return [part.content(f"{param}[{index}]", omitted) for index, part in enumerate(content)]


def _text(content: str | list[ItemPart] | None, param: str, omitted: list[chat.Omitted]) -> str:
    parts = _parts(content, f"{param}.content", omitted)
    omitted += [chat.Omitted(part.param, part.kind) for part in parts if not isinstance(part, str)]
    return "\n".join(part for part in parts if isinstance(part, str))
