"""The dialect's kinds of tool as plain functions, which is all that chat templates know."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.api.fields import Body, Items
from foredraft.api.text_tools import text_tool
from foredraft.chat.conversation import Tool
from foredraft.contracts.errors import InvalidRequestError

_DEFAULT_NAMESPACE = "functions"


class ResponsesTool(Body):
    """One shape for every kind of tool, so that a hosted one is passed over."""

    model_config = Body.model_config | {"extra": "allow"}

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "Items[ResponsesTool] | None" = None


@dataclass(frozen=True)
class OfferedTool:
    """A function for the model, and what the client knows it as."""

    function: Tool
    name: str
    namespace: str | None
    takes_text: bool


def flat_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}"


def offer(
    tools: Sequence[ResponsesTool], param: str, namespace: str | None = None
) -> dict[str, OfferedTool]:
    """The tools by the names that the model sees."""
    offered: dict[str, OfferedTool] = {}
    for index, tool in enumerate(tools):
        where = f"{param}[{index}]"
        if tool.type not in ("function", "custom", "namespace"):
            continue
        if not tool.name:
            raise InvalidRequestError(f"'{where}.name' is required.", f"{where}.name")
        if tool.type == "namespace":
            found = offer(tool.tools or (), f"{where}.tools", tool.name)
        else:
            function = _function(tool, flat_name(tool.name, namespace), where)
            takes_text = tool.type == "custom"
            found = {function.name: OfferedTool(function, tool.name, namespace, takes_text)}
        if twice := [name for name in found if name in offered]:
            raise InvalidRequestError(f"Two tools are both called '{twice[0]}'.", where)
        offered.update(found)
    return offered


def _function(tool: ResponsesTool, name: str, param: str) -> Tool:
    description = tool.description or ""
    if tool.type == "function":
        strict = bool(tool.strict)
        return Tool(name, description, tool.parameters or {}, strict, f"{param}.parameters")
    return text_tool(name, description, tool.format or {}, f"{param}.format")
