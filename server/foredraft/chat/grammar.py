"""The grammar that holds a reply to its tool choice, its strict tools and its response format."""

import json
import re
from dataclasses import replace

from foredraft.chat.argument_grammar import ArgumentGrammar
from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.conversation import Conversation, NamedTool, Tool
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.lark import ANY_TEXT, Lark
from foredraft.chat.parser import ReplyShape
from foredraft.chat.schema import Schema, properties
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar
from foredraft.sampling.grammar import JSON_OPTIONS, check_grammar

_ID = "@id@"


def is_constrained(conversation: Conversation) -> bool:
    return conversation.response_format is not None or _constrains_calls(conversation)


def _constrains_calls(conversation: Conversation) -> bool:
    if conversation.tool_choice != "auto":
        return conversation.tool_choice != "none"
    answer = conversation.response_format
    if answer:
        return bool(conversation.tools) and answer.kind == "json_schema"
    return any(tool.strict for tool in conversation.tools)


def reply_grammar(
    conversation: Conversation, shape: ReplyShape, control: ControlTokens
) -> Grammar | None:
    answer, channels = conversation.response_format, shape.format.channels
    after = shape.reasoning.close if shape.reasoning and shape.in_reasoning else None
    lark = Lark(control)
    if _constrains_calls(conversation):
        options, param = _calls_or_answer(lark, conversation, shape, control), "tools"
    elif answer and answer.kind == "json_schema" and channels:
        options, param = _answer(lark, answer, shape), answer.param
    elif answer:
        # A client's own grammar cannot be wrapped, so it waits for the answer's header.
        return replace(answer, starts_after=channels.answer_open if channels and after else after)
    else:
        return None
    if channels:
        lead = lark.literal(channels.restart if after else "")
    else:
        # Models leave a line or two after their reasoning, also after an empty one.
        free = conversation.tool_choice == "auto" and not answer
        lead = r"/\n{1,2}/?" if shape.reasoning and not free else ""
    return Grammar("lark", lark.source(f"{lead} ({options})"), param, after)


def _answer(lark: Lark, answer: Grammar, shape: ReplyShape) -> str:
    channels = shape.format.channels
    opening = lark.literal(channels.answer_open) if channels and not shape.in_answer else ""
    check_grammar(answer)
    schema = json.loads(answer.source)
    keywords = schema if isinstance(schema, dict) else {}
    return f"{opening} {lark.json({**keywords, 'x-guidance': JSON_OPTIONS})}"


def _calls_or_answer(
    lark: Lark, conversation: Conversation, shape: ReplyShape, control: ControlTokens
) -> str:
    form, choice = shape.format, conversation.tool_choice
    bodies = [
        _call_body(lark, form, tool, _usable_schema(tool, index, form, control))
        for index, tool in enumerate(conversation.tools)
        if tool.name in shape.tools
    ]
    body = lark.rule(" | ".join(bodies))
    rest = body
    if shape.parallel and form.parallel and not isinstance(choice, NamedTool):
        rest += f" ({lark.literal(form.separator + form.call_open)} {body})*"
    rest += f" {lark.literal(form.calls_close)}"
    opening = form.calls_open + form.call_open
    calls = f"{lark.literal(opening)} {rest}"
    if choice != "auto":
        return calls
    if conversation.response_format:
        return f"{calls} | {_answer(lark, conversation.response_format, shape)}"
    if form.channels:
        return f"{calls} | {lark.literal(form.channels.answer_open)} {ANY_TEXT}"
    if not form.trigger:
        return rf"{calls} | /\s*[^{{\s](?s:.*)/"
    opened = lark.text_then(ANY_TEXT, form.trigger)
    return f"{ANY_TEXT} | {opened} {lark.literal(opening.removeprefix(form.trigger))} {rest}"


def _call_body(lark: Lark, form: ToolFormat, tool: Tool, schema: Schema) -> str:
    """One call, after its `call_open`."""
    head = form.head(lark.guard(tool.name), _ID).removeprefix(form.call_open)
    pieces = head.rsplit(_ID, 1) if form.id_open else [head]
    opening = " /[0-9A-Za-z]{9}/ ".join(map(lark.literal, pieces))
    arguments = ArgumentGrammar(lark, schema, tool.strict).arguments(form.arguments)
    return lark.rule(f"{opening} {arguments} {lark.literal(form.tail)}")


def _usable_schema(tool: Tool, index: int, form: ToolFormat, control: ControlTokens) -> Schema:
    """The tool's schema if it compiles; otherwise, unless it is strict, just its keys and types."""
    lark, param = Lark(control), tool.param or f"tools[{index}].function.parameters"
    try:
        source = lark.source(_call_body(lark, form, tool, tool.parameters))
        check_grammar(Grammar("lark", source, param))
        return tool.parameters
    except (InvalidRequestError, TypeError) as error:
        if tool.strict:
            reason = str(error).partition("\n")[0].removeprefix(f"{param} cannot be compiled: ")
            reason = re.sub(r"^at \d+\(\d+\): ", "", reason)
            message = f"The strict tool '{tool.name}' cannot be enforced ({param}): {reason}"
            raise InvalidRequestError(message, param) from None
    known = properties(tool.parameters, tool.parameters)
    return {
        "properties": {
            key: {"type": "string"} if value.get("type") == "string" else {}
            for key, value in known.items()
        }
    }
