"""The body of a chat completion, and the conversation that it holds."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from foredraft.api.openai.options import OpenAIFields, ReasoningFields
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import ReplyOptions
from foredraft.api.serving.fields import Body, Items, refused
from foredraft.api.serving.text_tools import text_as_arguments, text_tool
from foredraft.chat.conversation import (
    Conversation,
    Image,
    Message,
    NamedTool,
    Omitted,
    Tool,
    ToolCall,
    ToolChoice,
    message_of,
)
from foredraft.contracts.errors import InvalidRequestError


def _not_zero(value: int) -> int:
    if value == 0:
        raise ValueError("it should be at least 1, or -1 for no limit")
    return value


MaxTokens = Annotated[int, Field(ge=-1), AfterValidator(_not_zero)]


class CalledFunction(Body):
    name: str = ""
    # Some clients send back the parsed object.
    arguments: str | dict[str, Any] | None = None


class CalledCustom(Body):
    name: str = ""
    input: str = ""


class ChatToolCall(Body):
    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    def call(self, param: str) -> ToolCall:
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, text_as_arguments(self.custom.input))
        if self.function is None:
            raise InvalidRequestError(f"'{param}.function' is required.", f"{param}.function")
        given = self.function.arguments
        text = json.dumps(given, ensure_ascii=False) if isinstance(given, dict) else given
        return ToolCall(self.id or "", self.function.name, text or "{}")


class ContentPart(Body):
    """One shape for every kind of part, since a history must never be refused for a new kind."""

    type: str = Field("text", max_length=64)
    text: str | None = None
    refusal: str | None = None
    # Mistral's clients nest a list of text parts here.
    thinking: "str | Items[ContentPart] | None" = None
    reasoning: str | None = None
    image_url: str | dict[str, Any] | None = None

    @property
    def is_reasoning(self) -> bool:
        return "thinking" in self.type or "reasoning" in self.type

    def reasoning_text(self) -> str:
        if isinstance(self.thinking, list):
            return "".join(part.text or "" for part in self.thinking)
        return self.thinking or self.reasoning or self.text or ""

    def content(self, param: str) -> str | Image:
        if (text := self.refusal if self.text is None else self.text) is not None:
            return text
        if self.type == "text":
            return ""
        url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        kind = "image" if self.type == "image_url" else self.type
        return Image(url if isinstance(url, str) else "", param, kind=kind)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ChatToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    function_call: Any = Field(None, description="Left out: use `tool_calls`.")
    audio: Any = Field(None, description="Left out.")

    def omitted(self, index: int) -> Iterator[Omitted]:
        for name in ("function_call", "audio"):
            if getattr(self, name):
                yield Omitted(f"messages[{index}].{name}", name)
        for at, part in enumerate(self.content if isinstance(self.content, list) else ()):
            if part.is_reasoning and not part.reasoning_text():
                yield Omitted(f"messages[{index}].content[{at}]", part.type)

    def message(self, index: int) -> Message:
        param = f"messages[{index}]"
        if self.content is None and self.role not in ("assistant", "tool"):
            raise InvalidRequestError(f"'{param}.content' is required.", f"{param}.content")
        parts = self.content if isinstance(self.content, list) else []
        content = [
            part.content(f"{param}.content[{at}]")
            for at, part in enumerate(parts)
            if not part.is_reasoning
        ]
        in_parts = "".join(part.reasoning_text() for part in parts if part.is_reasoning)
        calls = enumerate(self.tool_calls or ())
        return message_of(
            self.role,
            [self.content] if isinstance(self.content, str) else content or [self.refusal or ""],
            reasoning=self.reasoning_content or self.reasoning or in_parts,
            tool_calls=tuple(each.call(f"{param}.tool_calls[{at}]") for at, each in calls),
            tool_call_id=self.tool_call_id,
            name=self.name,
            param=param,
        )


class FunctionDefinition(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomFormat(Body):
    grammar: dict[str, Any] | None = None


class CustomDefinition(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    format: CustomFormat | None = None


class ChatTool(Body):
    type: Literal["function", "custom"] = "function"
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None

    def tool(self, param: str = "tools") -> Tool:
        if self.type == "custom" and (custom := self.custom):
            grammar = custom.format and custom.format.grammar
            where = f"{param}.custom.format"
            return text_tool(custom.name, custom.description or "", grammar or {}, where)
        if self.type == "custom" or (given := self.function) is None:
            raise InvalidRequestError(f"'{param}.{self.type}' is required.", f"{param}.{self.type}")
        schema, where = given.parameters or {}, f"{param}.function.parameters"
        return Tool(given.name, given.description or "", schema, bool(given.strict), where)


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChatTool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatCompletionRequest(OpenAIFields, ReasoningFields):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    tools: Items[ChatTool] | None = Field(None, max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChatTool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = Field(
        None, description="The reply goes on from a last `assistant` message."
    )
    add_generation_prompt: bool | None = Field(
        None, description="False ends the prompt with the last message."
    )
    chat_template: Any = refused("Set the template in the recipe")
    functions: Any = refused("Use 'tools'")

    def reply_options(self) -> ReplyOptions:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("'top_logprobs' needs 'logprobs': true.", "top_logprobs")
        top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self.options(self.max_completion_tokens or self.max_tokens, top_logprobs)

    def conversation(self) -> Conversation:
        self._check_continuation()
        choice, allowed = self._tool_choice()
        omitted = (o for at, each in enumerate(self.messages) for o in each.omitted(at))
        return Conversation(
            messages=tuple(each.message(index) for index, each in enumerate(self.messages)),
            tools=tuple(each.tool(f"tools[{at}]") for at, each in enumerate(self.tools or ())),
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_kwargs=self.template_kwargs(),
            response_format=self.constraint(),
            continue_last=bool(self.continue_final_message),
            add_generation_prompt=self.add_generation_prompt is not False,
            reasoning_budget=self.thinking_budget(),
            omitted=tuple(omitted),
        )

    def text_tools(self) -> set[str]:
        return {
            each.custom.name for each in self.tools or () if each.custom and each.type == "custom"
        }

    def _check_continuation(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            message = "Cannot set both add_generation_prompt and continue_final_message to true."
            raise InvalidRequestError(message, "add_generation_prompt")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            message = "'continue_final_message' needs a last message from the assistant."
            raise InvalidRequestError(message, "continue_final_message")

    def _tool_choice(self) -> tuple[ToolChoice, frozenset[str] | None]:
        choice = self.tool_choice or "auto"
        if isinstance(choice, ChatTool):
            return NamedTool(choice.tool("tool_choice").name), None
        if isinstance(choice, AllowedToolsChoice):
            allowed = choice.allowed_tools
            return allowed.mode, frozenset(each.tool("tool_choice").name for each in allowed.tools)
        return choice, None
