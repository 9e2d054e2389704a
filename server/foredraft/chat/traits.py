"""What a template can do, found by rendering small conversations with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.formats import NATIVE_FORMATS, REASONING_TAGS, TAUGHT_FORMATS
from foredraft.chat.formats.spec import Reasoning, ToolFormat
from foredraft.chat.schema import dump_json
from foredraft.chat.template import TemplateError

Turn = dict[str, Any]

_ARGUMENTS = {"key": "value"}
_TOOL = {
    "name": "probe",
    "description": "@tool",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}},
        "required": ["key"],
    },
}
_IDS = ("probe0001", "probe0002")


@dataclass(frozen=True)
class Traits:
    format: ToolFormat
    # Whether the template writes calls and results, lists the tools, and takes two calls a turn.
    writes_calls: bool
    lists_tools: bool
    writes_parallel_calls: bool
    takes_system: bool
    keeps_later_system: bool
    must_alternate: bool
    reasoning: Reasoning | None
    # None if `enable_thinking` changes nothing.
    thinks_by_default: bool | None
    # The control tokens that follow a message's text, and the one that follows a reply's.
    message_ends: frozenset[int]
    reply_end: int | None


def _turns(*roles: str) -> list[Turn]:
    return [{"role": role, "content": f"@{index}"} for index, role in enumerate(roles)]


def _tool_turns(count: int) -> list[Turn]:
    calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {
                "name": "probe",
                "arguments": _ARGUMENTS,
                "arguments_text": dump_json(_ARGUMENTS),
            },
        }
        for call_id in _IDS[:count]
    ]
    results = [
        {"role": "tool", "content": "@result", "name": "probe", "tool_call_id": call_id}
        for call_id in _IDS[:count]
    ]
    return [*_turns("user"), {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _native_format(rendered: str) -> ToolFormat | None:
    """An exact match wins over one that differs in white space."""
    for squeeze in (str, lambda text: "".join(text.split())):
        for form in NATIVE_FORMATS:
            call = form.calls_open + form.head("probe", _IDS[0]) + form.write_arguments(_ARGUMENTS)
            if squeeze(form.signature or call) in squeeze(rendered):
                return form
    return None


def find_traits(source: str, render: Callable[..., str], control: ControlTokens) -> Traits:
    """`render` takes the messages, and other variables by keyword."""

    def attempt(messages: list[Turn], **variables: Any) -> str:
        try:
            return render(messages, **variables)
        except TemplateError:
            return ""

    def keeps(*roles: str) -> bool:
        text = attempt(_turns(*roles))
        places = [text.find(f"@{index}") for index in range(len(roles))]
        return -1 not in places and places == sorted(places)

    tools = [{"type": "function", "function": _TOOL}]
    with_call = attempt(_tool_turns(1), tools=tools)
    native = _native_format(with_call) if "@result" in with_call else None
    form = native or next(form for form in TAUGHT_FORMATS if form.signature in source)
    with_two = attempt(_tool_turns(2), tools=tools)

    takes_system = keeps("system", "user")
    dialogue = attempt(_turns(*["system"] * takes_system, "user", "assistant", "user"))
    after_texts = dialogue.split("@")[1:]
    ends = [next(iter(control.found_in(text)), None) for text in after_texts]

    default, on, off = (
        attempt(_turns("user"), **switch)
        for switch in ({}, {"enable_thinking": True}, {"enable_thinking": False})
    )
    tags = next((tags for tags in REASONING_TAGS if tags.close in source), None)
    return Traits(
        format=form,
        writes_calls=native is not None,
        lists_tools=native is not None and "@tool" in with_call,
        writes_parallel_calls=with_two.count("value") > with_call.count("value") and form.parallel,
        takes_system=takes_system,
        keeps_later_system=keeps("system", "user", "assistant", "system", "user", "system"),
        must_alternate=not keeps("user", "user"),
        reasoning=form.channels.reasoning if form.channels else tags,
        thinks_by_default=None if on == off else default == on,
        message_ends=frozenset(token for token in ends if token is not None),
        reply_end=ends[-2] if len(ends) > 2 and not form.channels else None,
    )
