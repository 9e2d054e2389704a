"""A conversation, whichever dialect it came in."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from foredraft.contracts.requests import Grammar

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    # JSON text. Clients send back whatever they were given, so it may be broken.
    arguments: str


@dataclass(frozen=True)
class Image:
    """As the client sent it. It is decoded and checked only for a model that reads images."""

    # A data URL, or bare base64.
    source: str = field(repr=False)
    # The request field that an error should name.
    param: str
    # How many characters of the message's content come before it.
    offset: int = 0
    # The dialect's name for the part. One that names no image, such as a file, no model reads.
    kind: str = "image"


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    # The call that a `tool` message answers.
    tool_call_id: str | None = None
    name: str | None = None
    images: tuple[Image, ...] = ()
    # The request field that it came from, such as `system` or `input[7]`.
    param: str = field(default="", compare=False)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    # A JSON Schema of the arguments object.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # Calls are held to the schema by a grammar, and the request fails if it cannot be compiled.
    strict: bool = False
    # The field that an error in the schema should name, if not that of chat completions.
    param: str | None = None
    # What the client asked of its calls that no schema can say, for the log.
    unenforced: str = ""
    # It is not listed at the top of the prompt, which then stays cached when the tool is loaded.
    # The message that loads it holds its `definitions`.
    deferred: bool = False


@dataclass(frozen=True)
class NamedTool:
    """The choice of one tool, which the model must call."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True)
class Omitted:
    param: str
    # The dialect's name for it.
    kind: str


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    # The names of the only tools that may be called. The others stay in the prompt.
    allowed_tools: frozenset[str] | None = None
    parallel_tool_calls: bool = True
    # Laid over the recipe's: `enable_thinking`, `reasoning_effort` and the like.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # What the answer must match. The prompt's grammar defers it until the reasoning is over.
    response_format: Grammar | None = None
    # Whether the reply goes on from a last `assistant` message instead of starting a new one.
    continue_last: bool = False
    # Tokens of reasoning, after which it is closed. None: the recipe's. -1: no limit.
    reasoning_budget: int | None = None
    # False ends the prompt with the last message, and not with the start of a reply.
    add_generation_prompt: bool = True
    # Reasoning is off unless the request or the recipe turns it on, whatever the template prefers.
    reasoning_is_opt_in: bool = False
    # What the request holds that the model is not shown, for the log.
    omitted: tuple[Omitted, ...] = ()
    # The time that the template is told it is, in seconds since the epoch. None: the present.
    began: float | None = None

    @property
    def callable_tools(self) -> list[Tool]:
        """Before a named choice narrows them."""
        allowed = () if self.tool_choice == "none" else self.allowed_tools
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]


def omission_notes(omitted: Iterable[Omitted]) -> list[str]:
    """One for each kind, since a long history repeats them. Only a plain name is logged."""
    by_kind: dict[str, list[str]] = {}
    for each in omitted:
        kind = each.kind if re.fullmatch("[a-z0-9_]{1,64}", each.kind) else "unknown"
        by_kind.setdefault(kind, []).append(each.param)
    return [
        f"{first}{f' and {len(more)} more' if more else ''}: left out: its type is {kind}"
        for kind, (first, *more) in by_kind.items()
    ]


def definitions(tools: Iterable[Tool]) -> str:
    """What a model reads of tools that are loaded in mid-conversation."""
    lines = [
        json.dumps(
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
            ensure_ascii=False,
        )
        for tool in tools
    ]
    return "\n".join(["These tools can be called now:", *lines]) if lines else "No tool was found."


def placeholder(kind: str, reason: str) -> str:
    return f"[{kind} left out: {reason}]"


def message_of(role: Role, parts: Iterable[str | Image], **fields: Any) -> Message:
    """Texts are joined by line breaks, and each image keeps its place among them."""
    texts: list[str] = []
    images: list[Image] = []
    length = 0
    for part in parts:
        if isinstance(part, Image):
            images.append(replace(part, offset=length))
        else:
            length += len(part) + bool(texts)
            texts.append(part)
    return Message(role, "\n".join(texts), images=tuple(images), **fields)
