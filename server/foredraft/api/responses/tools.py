"""The dialect's kinds of tool as plain functions, which is all that chat templates know."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foredraft.api.serving.fields import Body, Items
from foredraft.api.serving.text_tools import text_tool
from foredraft.chat.conversation import Omitted, Tool
from foredraft.contracts.errors import InvalidRequestError

_DEFAULT_NAMESPACE = "functions"
# The client's search for tools that it has not sent. It has no name of its own.
TOOL_SEARCH = "tool_search"

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]
_CALL_TYPES: dict[str, CallType] = {
    "function": "function_call",
    "custom": "custom_tool_call",
    TOOL_SEARCH: "tool_search_call",
}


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
    execution: str | None = None

    @property
    def is_hosted(self) -> bool:
        if self.type == TOOL_SEARCH:
            return self.execution != "client"
        return self.type not in (*_CALL_TYPES, "namespace")


@dataclass(frozen=True)
class OfferedTool:
    """A function for the model, and what the client knows it as."""

    function: Tool
    name: str
    namespace: str | None
    call_type: CallType


def flat_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}"


def offer(
    tools: Sequence[ResponsesTool], param: str, omitted: list[Omitted], namespace: str | None = None
) -> dict[str, OfferedTool]:
    """The tools by the names that the model sees. Hosted ones are added to `omitted`."""
    offered: dict[str, OfferedTool] = {}
    for index, tool in enumerate(tools):
        where, name = f"{param}[{index}]", TOOL_SEARCH if tool.type == TOOL_SEARCH else tool.name
        if tool.is_hosted:
            omitted.append(Omitted(where, tool.type))
            continue
        if not name:
            raise InvalidRequestError(f"'{where}.name' is required.", f"{where}.name")
        if tool.type == "namespace":
            found = offer(tool.tools or (), f"{where}.tools", omitted, name)
        else:
            function = _function(tool, flat_name(name, namespace), where)
            found = {function.name: OfferedTool(function, name, namespace, _CALL_TYPES[tool.type])}
        if twice := [name for name in found if name in offered]:
            raise InvalidRequestError(f"Two tools are both called '{twice[0]}'.", where)
        offered.update(found)
    return offered


def _function(tool: ResponsesTool, name: str, param: str) -> Tool:
    description = tool.description or ""
    if tool.type != "custom":
        strict = bool(tool.strict)
        return Tool(name, description, tool.parameters or {}, strict, f"{param}.parameters")
    return text_tool(name, description, tool.format or {}, f"{param}.format")
