"""The bodies of /api/chat and /api/generate."""

import asyncio
import json
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, StrictInt, model_validator
from starlette.requests import Request

from foredraft.api.openai.chat_request import ChatTool
from foredraft.api.services import Services
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import ReplyOptions
from foredraft.api.serving.fields import Body, GenerationFields, Items, Json, ModelFields, refused
from foredraft.catalog.catalog import Entry
from foredraft.chat.conversation import Conversation, Image, Message, ToolCall
from foredraft.chat.grammars.answer import json_answer
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.recipe import ANY_MODEL
from foredraft.contracts.requests import Grammar

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_DURATION = re.compile(rf"([0-9]{{1,20}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})")
# Some clients spell it as the largest duration, which is no date.
_FOR_EVER = 1e9


async def model_id(request: Request, name: str) -> str:
    """Ollama's clients add the tag `:latest`, which counts only where a recipe spells it."""
    services, bare = Services.of(request), name.removesuffix(":latest")
    if bare != name:
        if services.pool.status(name).recipe:
            return name
        entry = await asyncio.to_thread(services.catalog.get, name)
        if entry and name in (entry.id, *entry.recipe.aliases):
            return name
    return bare or "default"


def own_aliases(entry: Entry) -> list[str]:
    """Those that are names of their own, and not just other spellings of the model's id."""
    stem = entry.id.lower().partition(":")[0]

    def is_spelling(alias: str) -> bool:
        name, _, tag = alias.lower().partition(":")
        return name.endswith(stem) if "/" in stem else name == stem and not tag

    aliases = () if entry.origin == "discovered" else entry.recipe.aliases
    return [alias for alias in aliases if alias != ANY_MODEL and not is_spelling(alias)]


def _seconds(given: float | str) -> float:
    """Of a number, or of a duration as Go writes it. A negative one is for ever."""
    if isinstance(given, str):
        text = given.strip()
        parts = _DURATION.findall(text)
        if not parts or "".join(map("".join, parts)) != text.lstrip("+-"):
            raise ValueError('it should be seconds, or a duration such as "1h30m"')
        given = sum(float(number) * _UNITS[unit] for number, unit in parts)
        given *= -1 if text.startswith("-") else 1
    return given if 0 <= given < _FOR_EVER else math.inf


KeepAlive = Annotated[
    Annotated[float | str, AfterValidator(_seconds)] | None,
    Field(description="How long the model stays loaded once it is idle. Negative: for ever."),
]


class NamedModel(ModelFields):
    @model_validator(mode="before")
    @classmethod
    def _read_older_name(cls, given: Any) -> Any:
        """Ollama's own client sends both fields, and leaves either empty."""
        is_older = isinstance(given, dict) and given.get("name") and not given.get("model")
        return given | {"model": given["name"]} if is_older else given


class Options(GenerationFields):
    model_config = ConfigDict(extra="allow")

    num_predict: int | None = Field(None, ge=-2, description="Negative: no limit.")
    stop: Items[str] | None = None


class OllamaFields(ModelFields):
    stream: bool | None = True
    options: Options | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    keep_alive: KeepAlive = None
    truncate: bool | None = Field(None, description="False refuses a history that is too long.")
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)

    @property
    def streams(self) -> bool:
        return self.stream is not False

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
    context: Items[StrictInt] | None = Field(None, description="An earlier reply's, to go on from.")

    @property
    def is_templated(self) -> bool:
        return not (self.raw or self.suffix)

    def check(self) -> None:
        for param in ("images", "context"):
            if getattr(self, param) and not self.is_templated:
                raise InvalidRequestError(f"'{param}' cannot go with 'raw' or 'suffix'.", param)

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
