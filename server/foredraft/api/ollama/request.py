"""The bodies of /api/chat and /api/generate."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field
from starlette.requests import Request

from foredraft.api.openai.chat_request import ChatTool
from foredraft.api.services import Services
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import ReplyOptions
from foredraft.api.serving.fields import Body, GenerationFields, Items, Json, refused
from foredraft.chat.conversation import Conversation, Image, Message, ToolCall
from foredraft.chat.grammars.answer import json_answer
from foredraft.contracts.errors import InvalidRequestError, UnknownModelError
from foredraft.contracts.requests import Grammar


async def model_id(request: Request, name: str) -> str:
    """Ollama's clients add the tag `:latest`, which counts only where a recipe spells it."""
    bare = name.removesuffix(":latest")
    if bare != name:
        with contextlib.suppress(UnknownModelError):
            recipe = await Services.of(request).pool.recipe(name)
            if name in (recipe.model_name, *recipe.aliases):
                return name
    return bare or "default"


class Options(GenerationFields):
    model_config = ConfigDict(extra="allow")

    num_predict: int | None = Field(None, ge=-2, description="Negative: no limit.")
    stop: Items[str] | None = None


class OllamaFields(Body):
    model: str = Field("default", max_length=512)
    stream: bool | None = True
    options: Options | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    keep_alive: float | str | None = Field(
        None, description="0 in a request without a prompt unloads the model."
    )
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)

    @property
    def streams(self) -> bool:
        return self.stream is not False

    @property
    def unloads(self) -> bool:
        return str(self.keep_alive).rstrip("smh") in ("0", "0.0")

    def fields(self, model: str) -> GenerationFields:
        given = self.options or Options()
        seed = None if given.seed == -1 else given.seed
        return given.model_copy(update={"model": model, "stream": self.streams, "seed": seed})

    def reply_options(self) -> ReplyOptions:
        given = self.options or Options()
        return ReplyOptions(
            max_tokens=given.num_predict and max(given.num_predict, -1),
            stop=tuple(given.stop or ()),
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def constraint(self) -> Grammar | None:
        schema = self.format if isinstance(self.format, dict) else {"type": "object"}
        return json_answer(schema, "format") if self.format else None

    def _conversation(self, messages: Sequence[Message], tools: Sequence[ChatTool]) -> Conversation:
        thinking: Json = {} if self.think is None else {"enable_thinking": bool(self.think)}
        if isinstance(self.think, str):
            thinking["reasoning_effort"] = self.think
        return Conversation(
            messages=tuple(messages),
            tools=tuple(each.tool(f"tools[{index}]") for index, each in enumerate(tools)),
            template_kwargs=thinking,
            response_format=self.constraint(),
            continue_last=messages[-1].role == "assistant",
        )


class OllamaFunction(Body):
    name: str = ""
    arguments: Json | None = None


class OllamaCall(Body):
    id: str | None = None
    function: OllamaFunction


class OllamaMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: Items[str] | None = Field(None, description="Base64.")
    tool_calls: Items[OllamaCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatRequest(OllamaFields):
    messages: Items[OllamaMessage] | None = Field(None, max_length=limits.MESSAGES)
    tools: Items[ChatTool] | None = Field(None, max_length=limits.TOOLS)

    def conversation(self) -> Conversation:
        """Calls and results may have no ids. They are then paired by name, and else in order."""
        messages: list[Message] = []
        unanswered: list[ToolCall] = []
        for index, given in enumerate(self.messages or ()):
            calls = tuple(
                ToolCall(
                    call.id or f"call_{index}_{number}",
                    call.function.name,
                    json.dumps(call.function.arguments or {}, ensure_ascii=False),
                )
                for number, call in enumerate(given.tool_calls or ())
            )
            answered = _answered(given, unanswered) if given.role == "tool" else None
            unanswered = list(calls) or unanswered
            messages.append(
                Message(
                    given.role,
                    given.content or "",
                    given.thinking or "",
                    calls,
                    answered.id if answered else given.tool_call_id,
                    given.tool_name or (answered.name if answered else None),
                    images=_images(given.images, f"messages[{index}].images"),
                    param=f"messages[{index}]",
                )
            )
        return self._conversation(messages, self.tools or ())


class OllamaGenerateRequest(OllamaFields):
    prompt: str | None = None
    suffix: str | None = Field(None, description="The reply fills in between `prompt` and this.")
    system: str | None = None
    images: Items[str] | None = Field(None, description="Base64.")
    raw: bool | None = Field(None, description="No template is applied.")
    template: Any = refused("Set the template in the recipe, or send 'raw': true")
    context: Any = Field(None, description="Refused: use /api/chat.")

    def check(self) -> None:
        if self.context:
            message = "'context' is not supported. Send the earlier messages to /api/chat."
            raise InvalidRequestError(message, "context")
        if self.images and (self.raw or self.suffix):
            raise InvalidRequestError("'images' cannot go with 'raw' or 'suffix'.", "images")

    def conversation(self) -> Conversation:
        system = [Message("system", self.system, param="system")] if self.system else []
        user = Message(
            "user", self.prompt or "", images=_images(self.images, "images"), param="prompt"
        )
        return self._conversation([*system, user], ())


def _answered(result: OllamaMessage, unanswered: list[ToolCall]) -> ToolCall | None:
    """Takes the call out of `unanswered`."""
    by_id = [call for call in unanswered if call.id == result.tool_call_id]
    by_name = [call for call in unanswered if call.name == result.tool_name]
    call = next(iter(by_id or by_name or unanswered), None)
    if call is not None:
        unanswered.remove(call)
    return call


def _images(sources: Sequence[str] | None, param: str) -> tuple[Image, ...]:
    return tuple(Image(source, f"{param}[{i}]", 0) for i, source in enumerate(sources or ()))
