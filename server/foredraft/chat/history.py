"""Reshapes a conversation into messages that its template will take, keeping their order."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby, pairwise, takewhile
from string import Template
from typing import Any

from foredraft.chat.control_tokens import image_mark
from foredraft.chat.conversation import Message, Role, ToolCall
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import JsonArguments
from foredraft.chat.probing.renderer import Turn, with_reasoning
from foredraft.chat.probing.traits import Traits
from foredraft.chat.schema import dump_json, load_arguments

Guard = Callable[[Any], Any]

# Stands for a turn that a template insists on.
_FILLER = "..."


def template_messages(
    messages: Sequence[Message], tools: list[Turn], traits: Traits, guard: Guard
) -> list[Turn]:
    """`messages` and `tools` are already guarded, so that markup can join them."""
    opening = list(takewhile(lambda message: message.role == "system", messages))
    shaped = list(messages[len(opening) :])
    if not traits.keeps_lone_result and traits.writes_calls:
        shaped = list(_lone_results_as_user(shaped, traits.format))
    if traits.needs_question and _lacks_question(shaped):
        shaped.insert(0, Message("user", _FILLER))
    # Many templates list the tools after the first system message. Joined to that one, a second
    # that names the agent's folder would keep the tools out of the cache.
    apart = opening[1:] if tools and traits.keeps_later_system else []
    system = [message.content for message in opening[: len(opening) - len(apart)]]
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
        shaped[:0] = [Message("system" if traits.takes_system else "user", _join(system)), *apart]
    if traits.must_alternate:
        shaped = list(_alternating(shaped))

    names = {call.id: call.name for message in shaped for call in message.tool_calls}
    return [_turn(message, names, guard) for message in shaped]


def _join(texts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, texts))


def guarded(messages: Sequence[Message], guard: Guard) -> list[Message]:
    """With a numbered mark for each image. Arguments wait until their JSON has been read."""
    numbers = count()

    def content(message: Message) -> str:
        cuts = [0, *(image.offset for image in message.images), len(message.content)]
        first, *rest = (guard(message.content[start:end]) for start, end in pairwise(cuts))
        return "".join([first, *(image_mark(next(numbers)) + text for text in rest)])

    return [
        replace(
            message,
            role="system" if message.role == "developer" else message.role,
            content=content(message),
            reasoning=guard(message.reasoning),
            name=guard(message.name),
            tool_calls=tuple(replace(call, name=guard(call.name)) for call in message.tool_calls),
        )
        for message in messages
    ]


def _lone_results_as_user(messages: Sequence[Message], form: ToolFormat) -> Iterator[Message]:
    """Compaction may cut between a call and its result."""
    in_loop = False
    for message in messages:
        if message.role == "tool" and not in_loop:
            yield Message("user", Template(form.result).substitute(result=message.content))
            continue
        if message.role in ("user", "assistant"):
            in_loop = bool(message.tool_calls)
        yield message


def _lacks_question(messages: Sequence[Message]) -> bool:
    """After compaction a history may hold no user's turn, or begin inside a tool loop."""
    if not any(message.role == "user" for message in messages):
        return True
    return messages[0].role == "tool" or bool(messages[0].tool_calls)


def _instructions(form: ToolFormat, tools: list[Turn]) -> str:
    call = form.write("tool_name", form.write_arguments({"argument": "value"}), "call00001")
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
        if are_results and form.result:
            results = (Template(form.result).substitute(result=each.content) for each in group)
            yield Message("user", "\n".join(results) + form.after_results)
            continue
        for message in group:
            if calls := [
                form.write(call.name, _written(call, form, guard), _short_id(call.id), str(index))
                for index, call in enumerate(message.tool_calls)
            ]:
                text = "\n".join(filter(None, (message.content, form.join(calls))))
                message = replace(message, content=text, tool_calls=())
            yield message


def _written(call: ToolCall, form: ToolFormat, guard: Guard) -> str:
    if isinstance(form.arguments, JsonArguments):
        return str(guard(call.arguments or "{}"))
    return form.write_arguments(guard(load_arguments(call.arguments)))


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
            yield Message(due, _FILLER)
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
        turn = with_reasoning(turn, message.reasoning)
    if message.tool_calls:
        turn["tool_calls"] = [_call(call, guard) for call in message.tool_calls]
    if message.role == "tool":
        turn["tool_call_id"] = _short_id(message.tool_call_id or "")
    if name := message.name or names.get(message.tool_call_id or ""):
        turn["name"] = name
    return turn
