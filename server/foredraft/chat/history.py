"""Reshapes a conversation into messages that its template will take, keeping their order."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from string import Template
from typing import Any

from foredraft.chat.conversation import Message, Role, ToolCall
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.schema import dump_json, load_arguments
from foredraft.chat.traits import Traits, Turn

Guard = Callable[[Any], Any]


def template_messages(
    messages: Sequence[Message], tools: list[Turn], traits: Traits, guard: Guard
) -> list[Turn]:
    """`tools` are already guarded. All else from the user is guarded before markup joins it."""
    shaped = [_guarded(message, guard) for message in messages]
    opening = list(takewhile(lambda message: message.role == "system", shaped))
    shaped = shaped[len(opening) :]
    system = [message.content for message in opening]
    if tools and not traits.lists_tools:
        system.append(_instructions(traits.format, tools))

    if not traits.keeps_later_system:
        shaped = _later_system_as_user(shaped)
    if not traits.writes_calls:
        shaped = list(_calls_as_text(shaped, traits.format, guard))
    elif not traits.writes_parallel_calls:
        shaped = list(_one_call_a_turn(shaped))
    if traits.format.text_joins_reasoning:
        shaped = [_text_as_reasoning(message) for message in shaped]
    if system:
        shaped.insert(0, Message("system" if traits.takes_system else "user", _join(system)))
    if traits.must_alternate:
        shaped = list(_alternating(shaped))

    names = {call.id: call.name for message in shaped for call in message.tool_calls}
    return [_turn(message, names, guard) for message in shaped]


def _join(texts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _guarded(message: Message, guard: Guard) -> Message:
    """Arguments are left for later: their JSON has to be read first."""
    return replace(
        message,
        role="system" if message.role == "developer" else message.role,
        content=guard(message.content),
        reasoning=guard(message.reasoning),
        name=guard(message.name),
        tool_calls=tuple(replace(call, name=guard(call.name)) for call in message.tool_calls),
    )


def _instructions(form: ToolFormat, tools: list[Turn]) -> str:
    call = form.head("tool_name") + form.write_arguments({"argument": "value"}) + form.tail
    return Template(form.instructions).substitute(tools=dump_json(tools), example=form.join([call]))


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    """Joining the message before it keeps a tool loop from looking like a new question."""
    groups: list[list[Message]] = []
    for message in messages:
        if message.role != "system":
            groups.append([message])
            continue
        note = Message("user", f"<system>\n{message.content}\n</system>")
        if groups and groups[-1][0].role != "assistant":
            groups[-1].append(note)
        else:
            groups.append([note])
    return [_merged(group) for group in groups]


def _merged(group: list[Message]) -> Message:
    return replace(group[0], content=_join([message.content for message in group]))


def _calls_as_text(messages: list[Message], form: ToolFormat, guard: Guard) -> Iterator[Message]:
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            results = (Template(form.result).substitute(result=each.content) for each in group)
            yield Message("user", "\n".join(results) + form.after_results)
            continue
        for message in group:
            if calls := [
                form.head(call.name) + guard(call.arguments or "{}") + form.tail
                for call in message.tool_calls
            ]:
                text = "\n".join(filter(None, (message.content, form.join(calls))))
                message = replace(message, content=text, tool_calls=())
            yield message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Puts each result right after its call, since these templates pair them by position."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while index < len(messages) and messages[index].role == "tool":
            results.setdefault(messages[index].tool_call_id, []).append(messages[index])
            index += 1
        for call in message.tool_calls:
            yield replace(message, tool_calls=(call,))
            yield from results.pop(call.id, ())
            message = Message("assistant")
        for unmatched in results.values():
            yield from unmatched


def _text_as_reasoning(message: Message) -> Message:
    if not message.tool_calls:
        return message
    return replace(message, content="", reasoning=_join((message.reasoning, message.content)))


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Calls and results do not count as turns; a missing turn is filled in."""
    due: Role = "user"
    for (role, has_calls), group in groupby(messages, lambda m: (m.role, bool(m.tool_calls))):
        if has_calls or role not in ("user", "assistant"):
            yield from group
            continue
        if role != due:
            yield Message(due, "...")
        yield _merged(list(group))
        due = "assistant" if role == "user" else "user"


def _short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters and digits, and others do not mind."""
    return re.sub("[^0-9A-Za-z]", "", call_id)[-9:].rjust(9, "0")


def _call(call: ToolCall, guard: Guard) -> Turn:
    function = {
        "name": call.name,
        "arguments": guard(load_arguments(call.arguments)),
        "arguments_text": guard(call.arguments.strip() or "{}"),
    }
    return {"id": _short_id(call.id), "type": "function", "function": function}


def _turn(message: Message, names: dict[str, str], guard: Guard) -> Turn:
    """Templates test whether keys are present, so empty ones are left out."""
    turn: Turn = {"role": message.role, "content": message.content}
    if message.reasoning:
        turn["reasoning_content"] = turn["thinking"] = message.reasoning
    if message.tool_calls:
        turn["tool_calls"] = [_call(call, guard) for call in message.tool_calls]
    if message.role == "tool":
        turn["tool_call_id"] = _short_id(message.tool_call_id or "")
    if name := message.name or names.get(message.tool_call_id or ""):
        turn["name"] = name
    return turn
