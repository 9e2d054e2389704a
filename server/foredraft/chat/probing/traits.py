"""All that is learned of a template, once for each model."""

import re
from dataclasses import dataclass, replace
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.formats import NATIVE_FORMATS, TAUGHT_FORMATS
from foredraft.chat.formats.hermes import GENERIC
from foredraft.chat.formats.spec import Reasoning, ToolFormat
from foredraft.chat.probing.calls import NAMES, derive_format, tool_turns
from foredraft.chat.probing.instructions import instructed_format, tools_variables
from foredraft.chat.probing.renderer import Renderer, Turn
from foredraft.chat.probing.replies import RESULT, Marks, Replies

_PARAMETERS = {
    "type": "object",
    "properties": {
        "key_a": {"type": "string", "description": "A text."},
        "key_b": {"type": "integer", "description": "A number."},
    },
    "required": ["key_a"],
}
_INNER = {"key_inner": {"type": "string", "description": "A text."}}
_NESTING = {
    **_PARAMETERS,
    "properties": {"key_a": {"type": "object", "description": "An object.", "properties": _INNER}},
}
_REFERRING = {
    **_PARAMETERS,
    "properties": {"key_a": {"$ref": "#/$defs/part", "type": "string", "description": "A text."}},
    "$defs": {"part": {"title": "@definition"}},
}


@dataclass(frozen=True)
class Switch:
    """The variables that turn a template's reasoning on and off."""

    on: dict[str, Any]
    off: dict[str, Any]


_SWITCHES = (
    Switch({"enable_thinking": True}, {"enable_thinking": False}),
    Switch({"thinking": True}, {"thinking": False}),
    Switch({"thinking_mode": "enabled"}, {"thinking_mode": "disabled"}),
)
# Any template may print an effort, so these count only if the lower one adds to the prompt's end.
_EFFORTS = tuple(
    Switch({"reasoning_effort": "high"}, {"reasoning_effort": off}) for off in ("low", "no_think")
)


@dataclass(frozen=True)
class Traits:
    format: ToolFormat
    # Whether the template writes calls and results, lists the tools, and takes two calls a turn.
    writes_calls: bool
    lists_tools: bool
    writes_parallel_calls: bool
    # It writes calls, but in a way that could not be derived.
    has_unread_calls: bool
    # It prints a tool's schema as JSON, and does not walk it.
    prints_schemas: bool
    shows_nesting: bool
    # It writes a tool's result that follows no call.
    keeps_lone_result: bool
    takes_system: bool
    keeps_later_system: bool
    must_alternate: bool
    # It refuses or garbles a tool loop that no user's message opens.
    needs_question: bool
    reasoning: Reasoning | None
    switch: Switch | None
    thinks_by_default: bool
    # The control tokens that follow a message's text.
    message_ends: frozenset[int]
    # What follows a user's text, up to the end of the first control token.
    question_end: str
    # What ends a reply, and the text at which one must stop.
    ending: str
    stop: str

    @property
    def shortcomings(self) -> tuple[str, ...]:
        """A sentence if the model is taught a tool format that may not be its own."""
        if self.format.name != GENERIC.name:
            return ()
        calls = (
            "tool calls in a form that cannot be read" if self.has_unread_calls else "no tool calls"
        )
        return (
            f"The chat template writes {calls}, so a request with tools teaches the model a "
            "generic format, which it may follow badly.",
        )


def _turns(*roles: str) -> list[Turn]:
    return [{"role": role, "content": f"@{index}"} for index, role in enumerate(roles)]


def _tools(parameters: dict[str, Any]) -> list[Turn]:
    functions = [{"name": name, "description": "@tool", "parameters": parameters} for name in NAMES]
    return [{"type": "function", "function": function} for function in functions]


def find_traits(source: str, renderer: Renderer, control: ControlTokens) -> Traits:
    def keeps(*roles: str) -> bool:
        text = renderer.attempt(_turns(*roles))
        places = [text.find(f"@{index}") for index in range(len(roles))]
        return -1 not in places and places == sorted(places)

    tools, question = _tools(_PARAMETERS), _turns("user")
    renderer.adopt_if_needed([*question, *tool_turns(1)], "value_a", "null content", tools=tools)
    with_call = renderer.attempt([*question, *tool_turns(1)], tools)
    switch, thinks_by_default = _switch(renderer)
    replies = Replies(renderer, tools, [switch.on, switch.off] if switch else [{}])
    marks = replies.marks(source, tool_turns(1)[0], control)
    native = _declared(with_call) or derive_format(replies, marks, control)
    form, marks = native or (_taught(source), marks)
    instructed = _instructed(source, renderer, tools) if form is GENERIC else None
    if not native:
        form = replace(instructed or form, layout=marks.layout)
    is_explained = bool(native or instructed or not form.result)
    lists_tools = is_explained and "@tool" in renderer.attempt(question, tools)
    referring = renderer.attempt(question, _tools(_REFERRING))

    takes_system = keeps("system", "user")
    opening = _turns(*["system"] * takes_system)
    # What a tool loop shows with a question before it, it must show without one too.
    loop = tool_turns(1) if native else [{"role": "assistant", "content": "value_a"}]
    asked = renderer.attempt([*opening, {"role": "user", "content": "Hello."}, *loop], tools)
    unasked, wanted = renderer.attempt([*opening, *loop], tools), ("@0", "@tool", "value_a")
    dialogue = renderer.attempt(_turns(*["system"] * takes_system, "user", "assistant", "user"))
    after_texts = [text[1:] for text in dialogue.split("@")[1:]]
    ends = [token for text in after_texts for token in control.found_in(text)[:1]]
    question_end = control.first_in(after_texts[-1]) if after_texts else None
    return Traits(
        format=form,
        writes_calls=native is not None,
        lists_tools=lists_tools,
        writes_parallel_calls=form.parallel,
        has_unread_calls=native is None and "value_a" in with_call and RESULT in with_call,
        prints_schemas="@definition" in referring and bool(re.search(r"""\$ref["']""", referring)),
        shows_nesting="key_inner" in renderer.attempt(question, _tools(_NESTING)),
        keeps_lone_result=RESULT in renderer.attempt([*question, *tool_turns(1)[1:]], tools),
        # Mistral Nemo's template drops it during a tool loop.
        takes_system=takes_system and ("@0" in asked or not asked),
        keeps_later_system=keeps("system", "user", "assistant", "system", "user", "system"),
        must_alternate=not keeps("user", "user"),
        needs_question=not all(each in unasked for each in wanted if each in asked),
        reasoning=marks.reasoning,
        switch=switch,
        thinks_by_default=thinks_by_default,
        message_ends=frozenset(ends),
        question_end=after_texts[-1][: question_end.end()] if question_end else "",
        ending=marks.ending,
        stop=marks.stop,
    )


def _declared(with_call: str) -> tuple[ToolFormat, Marks] | None:
    """A model with channels writes its headers in more ways than its template does."""
    for form in NATIVE_FORMATS:
        if form.channels and form.signature in with_call:
            return form, Marks(form.channels.reasoning, form.layout)
    return None


def _taught(source: str) -> ToolFormat:
    return next(form for form in TAUGHT_FORMATS if form.signature in source)


def _instructed(source: str, renderer: Renderer, tools: list[Turn]) -> ToolFormat | None:
    """The format that the template asks for. The renderer keeps the variable that shows it."""
    question = _turns("user")
    without = renderer.attempt(question)
    for name in tools_variables(source):
        renderer.tools_variable = name
        shown = renderer.attempt(question, tools)
        if "@tool" in shown and (form := instructed_format(shown, without)):
            as_tool, as_user = (
                renderer.attempt(_turns("user", "assistant", role)) for role in ("tool", "user")
            )
            # A result that the template writes as a user's words needs tags to be told from them.
            return replace(form, result="") if "@2" in as_tool and as_tool != as_user else form
    renderer.tools_variable = "tools"
    return None


def _switch(renderer: Renderer) -> tuple[Switch | None, bool]:
    """The switch that the template has, and whether it is on by default."""
    question = _turns("user")
    default = renderer.attempt(question)
    for switch in (*_SWITCHES, *_EFFORTS):
        on, off = (renderer.attempt(question, **each) for each in (switch.on, switch.off))
        if switch in _EFFORTS:
            default_end, on, off = (text.partition("@0")[2] for text in (default, on, off))
            if on and off.startswith(on) and off != on:
                return switch, default_end == on
        elif on and off and on != off:
            return switch, default == on
    return None, False
