"""The body of `/v1/responses`, and the conversation that it holds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

from pydantic import Field

from foredraft.api.fields import Body, GenerationFields, Items
from foredraft.api.responses.tools import OfferedTool, ResponsesTool, flat_name, offer
from foredraft.api.text_tools import text_as_arguments
from foredraft.chat import conversation as chat
from foredraft.chat.grammars.answer import json_answer
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


class ItemPart(Body):
    type: str = Field("", max_length=64)
    text: str | None = None
    refusal: str | None = None
    image_url: str | dict[str, Any] | None = None

    def as_text(self) -> str | None:
        return self.refusal if self.text is None else self.text

    def content(self, param: str) -> str | chat.Image:
        if (text := self.as_text()) is not None:
            return text
        url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        return chat.Image(url if isinstance(url, str) else "", param, kind=self.type)


class InputItem(Body):
    """One shape for every kind of item, so that a kind unknown here is passed over."""

    type: str = "message"
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Items[ItemPart] | None = None
    summary: Items[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | Items[ItemPart] | dict[str, Any] | None = None
    tools: Items[ResponsesTool] | None = None

    @property
    def is_assistants(self) -> bool:
        return self.role == "assistant" or self.type in ("reasoning", *_CALLS)

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}


# Each with the request field that an error should name.
Located = Sequence[tuple[InputItem, str]]


class ResponsesToolChoice(Body):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ResponsesTool] = Field(default_factory=list)


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat | None = None


class ReasoningOptions(Body):
    effort: str | None = None


class ResponsesRequest(GenerationFields):
    input: str | Items[InputItem] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    tools: Items[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    conversation: Any = Field(None, description="Refused: use `previous_response_id`.")
    background: bool | None = Field(None, description="Refused: use `stream`.")

    def offered_tools(self, items: Located) -> dict[str, OfferedTool]:
        offered = offer(self.tools or (), "tools")
        for item, param in items:
            if item.type == "additional_tools":
                offered |= offer(item.tools or (), f"{param}.tools")
        choice = self.tool_choice
        if isinstance(choice, ResponsesToolChoice) and choice.type == "allowed_tools":
            allowed = {tool.name for tool in choice.tools}
            return {
                name: tool
                for name, tool in offered.items()
                if tool.name in allowed or tool.namespace in allowed
            }
        return offered

    def to_conversation(
        self, items: Located, tools: Mapping[str, OfferedTool]
    ) -> chat.Conversation:
        for param, other in (("conversation", "previous_response_id"), ("background", "stream")):
            if getattr(self, param):
                raise InvalidRequestError(f"'{param}' is not supported. Use '{other}'.", param)
        system = [chat.Message("system", self.instructions)] if self.instructions else []
        effort = self.reasoning and self.reasoning.effort
        kwargs = {"reasoning_effort": effort} if effort else {}
        return chat.Conversation(
            messages=(*system, *_messages(items)),
            tools=tuple(tool.function for tool in tools.values()),
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_kwargs={**kwargs, **(self.chat_template_kwargs or {})},
            response_format=self._response_format(),
        )

    def items(self) -> list[InputItem]:
        given = self.input
        if given is None and not self.previous_response_id:
            raise InvalidRequestError("'input' is required.", "input")
        return [InputItem(role="user", content=given)] if isinstance(given, str) else given or []

    def _tool_choice(self) -> chat.ToolChoice:
        choice = self.tool_choice
        if not isinstance(choice, ResponsesToolChoice):
            return choice or "auto"
        if choice.type == "allowed_tools":
            return choice.mode
        return chat.NamedTool(flat_name(choice.name, choice.namespace))

    def _response_format(self) -> Grammar | None:
        wanted = self.text.format if self.text else None
        if wanted is None or wanted.type == "text":
            return None
        schema = {"type": "object"} if wanted.type == "json_object" else wanted.json_schema
        if schema is None:
            raise InvalidRequestError("'text.format.schema' is required.", "text.format.schema")
        return json_answer(schema, "text.format", strict=bool(wanted.strict))


def _messages(items: Located) -> Iterator[chat.Message]:
    """The items of one turn of the assistant are one message, as the model wrote them."""
    for is_assistants, group in groupby(items, lambda pair: pair[0].is_assistants):
        if is_assistants:
            yield _assistant_message([item for item, _ in group])
            continue
        for item, param in group:
            if item.type in _OUTPUTS:
                output = json.dumps(item.output) if isinstance(item.output, dict) else item.output
                parts = _parts(output, f"{param}.output")
                yield chat.message_of("tool", parts, tool_call_id=item.call_id)
            elif item.type == "message":
                if item.role is None:
                    raise InvalidRequestError(f"'{param}.role' is required.", f"{param}.role")
                yield chat.message_of(item.role, _parts(item.content, f"{param}.content"))


def _assistant_message(items: list[InputItem]) -> chat.Message:
    content, reasoning, calls = [], [], []
    for item in items:
        if item.type in _CALLS:
            arguments = item.arguments or ""
            if item.type == "custom_tool_call":
                arguments = text_as_arguments(item.input or "")
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            name = flat_name(item.name or "", item.namespace)
            calls.append(chat.ToolCall(item.call_id or "", name, text))
        elif item.type == "reasoning":
            reasoning.append(_text(item.content or item.summary))
        else:
            content.append(_text(item.content))
    return chat.Message("assistant", "".join(content), "".join(reasoning), tuple(calls))


def _parts(content: str | list[ItemPart] | None, param: str) -> list[str | chat.Image]:
    if not isinstance(content, list):
        return [content or ""]
    return [part.content(f"{param}[{index}]") for index, part in enumerate(content)]


def _text(content: str | list[ItemPart] | None) -> str:
    return "\n".join(part for part in _parts(content, "") if isinstance(part, str))
