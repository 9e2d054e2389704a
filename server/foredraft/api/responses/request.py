"""The body of `/v1/responses`, and the conversation that it holds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from foredraft.api.openai.options import ReasoningFields
from foredraft.api.responses.items import TRIGGER, InputItem, Located, messages_of
from foredraft.api.responses.tools import OfferedTool, ResponsesTool, flat_name, offer
from foredraft.api.serving.fields import Body, GenerationFields, Items, refused
from foredraft.chat import conversation as chat
from foredraft.chat.grammars.answer import json_answer
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar

# The reply is begun for the model, so that it neither reasons in what little room is left nor goes
# on with the task.
_SUMMARY_TURNS = (
    chat.Message(
        "user",
        "The conversation is about to be replaced by a summary, from which you will go on. Write "
        "that summary now, and call no tool. Give the task and its constraints, what has been "
        "done and found, the files, names and values that still matter, and what is left to do.",
    ),
    chat.Message("assistant", "Summary of the conversation so far:"),
)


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


class ResponsesRequest(GenerationFields, ReasoningFields):
    input: str | Items[InputItem] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    tools: Items[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    metadata: dict[str, str] | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    conversation: Any = refused("Use 'previous_response_id'")
    prompt: Any = refused("Use 'instructions'")
    background: Any = refused("Use 'stream'")

    @property
    def compacts(self) -> bool:
        return [item.type for item in self.items()[-1:]] == [TRIGGER]

    def read(self, items: Located) -> tuple[chat.Conversation, dict[str, OfferedTool]]:
        """The conversation, and its tools by the names that the model sees."""
        omitted: list[chat.Omitted] = []
        listed, items = _split_listed(items)
        tools = self._offered_tools(listed, items, omitted)
        system = (
            [chat.Message("system", self.instructions, param="instructions")]
            if self.instructions
            else []
        )
        messages = (*system, *messages_of(items[:-1] if self.compacts else items, omitted))
        conversation = chat.Conversation(
            messages=messages,
            tools=tuple(tool.function for tool in tools.values()),
            tool_choice=self._tool_choice(),
            allowed_tools=self._allowed_tools(tools),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_kwargs=self.template_kwargs(),
            response_format=self._response_format(),
            reasoning_budget=self.thinking_budget(),
            omitted=tuple(omitted),
        )
        return _summarizing(conversation) if self.compacts else conversation, tools

    def items(self) -> list[InputItem]:
        given = self.input
        if given is None and not self.previous_response_id:
            raise InvalidRequestError("'input' is required.", "input")
        return [InputItem(role="user", content=given)] if isinstance(given, str) else given or []

    def _offered_tools(
        self, listed: Located, items: Located, omitted: list[chat.Omitted]
    ) -> dict[str, OfferedTool]:
        offered = offer(self.tools or (), "tools", omitted)
        for item, param in listed:
            offered |= offer(item.tools or (), f"{param}.tools", omitted)
        loaded: dict[str, OfferedTool] = {}
        for item, param in items:
            loaded |= offer(item.tools or (), f"{param}.tools", omitted) if item.adds_tools else {}
        return offered | {
            name: replace(tool, function=replace(tool.function, deferred=name not in offered))
            for name, tool in loaded.items()
        }

    def _allowed_tools(self, tools: Mapping[str, OfferedTool]) -> frozenset[str] | None:
        choice = self.tool_choice
        if not (isinstance(choice, ResponsesToolChoice) and choice.type == "allowed_tools"):
            return None
        allowed = {tool.name or tool.type for tool in choice.tools}
        return frozenset(
            name for name, tool in tools.items() if allowed & {tool.name, tool.namespace}
        )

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


def _split_listed(items: Located) -> tuple[Located, Located]:
    """The items whose tools come before any reply, and so are listed, and then the others."""
    listed, others, has_replied = [], [], False
    for item, param in items:
        has_replied |= item.is_assistants
        if item.type == "additional_tools" and not has_replied:
            listed.append((item, param))
        else:
            others.append((item, param))
    return listed, others


def _summarizing(conversation: chat.Conversation) -> chat.Conversation:
    return replace(
        conversation,
        messages=(*conversation.messages, *_SUMMARY_TURNS),
        tool_choice="none",
        response_format=None,
        continue_last=True,
    )
