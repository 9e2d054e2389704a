"""The body of a chat completion, and the conversation that it holds."""

import json
from typing import Any, Literal

from pydantic import Field

from foredraft.api import limits
from foredraft.api.fields import Body, Items
from foredraft.api.generating import ReplyOptions
from foredraft.api.openai.options import Content, OpenAIFields, text_of
from foredraft.chat.conversation import (
    Conversation,
    Message,
    NamedTool,
    Tool,
    ToolCall,
    ToolChoice,
)
from foredraft.contracts.errors import InvalidRequestError


class CalledFunction(Body):
    name: str = ""
    # Some clients send back the parsed object.
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(Body):
    id: str | None = None
    function: CalledFunction

    def call(self) -> ToolCall:
        given = self.function.arguments
        text = json.dumps(given, ensure_ascii=False) if isinstance(given, dict) else given
        return ToolCall(self.id or "", self.function.name, text or "{}")


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ChatToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def message(self, index: int) -> Message:
        param = f"messages[{index}].content"
        if self.content is None and self.role not in ("assistant", "tool"):
            raise InvalidRequestError(f"'{param}' is required.", param)
        return Message(
            self.role,
            text_of(self.content, param),
            self.reasoning_content or self.reasoning or "",
            tuple(each.call() for each in self.tool_calls or ()),
            self.tool_call_id,
            self.name,
        )


class FunctionDefinition(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition

    def tool(self) -> Tool:
        given = self.function
        return Tool(given.name, given.description or "", given.parameters or {}, bool(given.strict))


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChatTool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatCompletionRequest(OpenAIFields):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    tools: Items[ChatTool] | None = Field(None, max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChatTool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = Field(
        None, description="The reply goes on from a last `assistant` message."
    )
    chat_template: Any = Field(None, description="Refused: only a recipe may set a template.")
    functions: Any = Field(None, description="Refused: use `tools`.")

    def reply_options(self) -> ReplyOptions:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("'top_logprobs' needs 'logprobs': true.", "top_logprobs")
        top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self.options(self.max_completion_tokens or self.max_tokens, top_logprobs)

    def conversation(self) -> Conversation:
        self._refuse_what_would_be_ignored()
        tools, choice = self._tools()
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return Conversation(
            messages=tuple(each.message(index) for index, each in enumerate(self.messages)),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_kwargs=effort | (self.chat_template_kwargs or {}),
            response_format=self.constraint(),
            continue_last=bool(self.continue_final_message),
        )

    def _refuse_what_would_be_ignored(self) -> None:
        if self.chat_template:
            message = "A request cannot set 'chat_template'. Set it in the recipe."
            raise InvalidRequestError(message, "chat_template")
        if self.functions:
            raise InvalidRequestError("'functions' is not supported. Use 'tools'.", "functions")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            message = "'continue_final_message' needs a last message from the assistant."
            raise InvalidRequestError(message, "continue_final_message")

    def _tools(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        tools = tuple(each.tool() for each in self.tools or ())
        choice = self.tool_choice or "auto"
        if isinstance(choice, ChatTool):
            return tools, NamedTool(choice.function.name)
        if isinstance(choice, AllowedToolsChoice):
            allowed = {each.function.name for each in choice.allowed_tools.tools}
            return tuple(tool for tool in tools if tool.name in allowed), choice.allowed_tools.mode
        return tools, choice
