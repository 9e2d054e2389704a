"""Whether a reply reasons: the variables that ask for it, and where the prompt leaves the model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.conversation import Conversation
from foredraft.chat.formats.spec import Reasoning
from foredraft.chat.grammars.reply import constrains_calls, is_constrained
from foredraft.chat.parsing.parser import ReplyShape
from foredraft.chat.probing.traits import Traits
from foredraft.contracts import requests


def template_variables(
    defaults: Mapping[str, Any], requested: Mapping[str, Any], traits: Traits, *, opt_in: bool
) -> dict[str, Any]:
    """`enable_thinking` also sets the switch that this template has in its place."""
    variables = {**defaults, **requested}
    switches = {"enable_thinking", "reasoning_effort", *(traits.switch.on if traits.switch else ())}
    if opt_in and switches.isdisjoint(variables):
        variables["enable_thinking"] = False
    effort = variables.get("reasoning_effort")
    if effort == "none":
        variables["reasoning_effort"] = "low"
        variables["enable_thinking"] = requested.get("enable_thinking") is True
    elif effort:
        variables.setdefault("enable_thinking", True)
    if traits.switch and variables.get("enable_thinking") is False:
        return variables | traits.switch.off
    if traits.switch and variables.get("enable_thinking"):
        return traits.switch.on | variables
    return variables


def opening(
    text: str, conversation: Conversation, variables: Mapping[str, Any], traits: Traits
) -> tuple[str, ReplyShape]:
    """What to add to the template's text, and where the reply then starts."""
    form, layout = traits.format, traits.format.layout
    tail = text[-500:].rstrip()
    tags = traits.reasoning and _as_opened(traits.reasoning, tail)
    is_off = variables.get("enable_thinking") is False and not form.channels
    shape = ReplyShape(form, reasoning=tags)
    closing = tags.close + layout.restart if tags else ""
    is_open = tags is not None and tail.endswith(tags.open.strip())
    in_answer = bool(layout.answer_open) and tail.endswith(layout.answer_open.strip())
    # Where every message closes alike, the closing tag alone may be the user's.
    closed = (tags.open.strip() if tags and layout.answer_open else "") + closing.rstrip()
    is_closed = in_answer or tail.endswith(closed)
    # A client's own grammar cannot be wrapped in the answer's markers.
    answer = conversation.response_format
    is_raw = (
        answer is not None and answer.kind != "json_schema" and not constrains_calls(conversation)
    )

    if conversation.continue_last:
        added = (closing if is_open else "") + ("" if in_answer else layout.answer_open)
        return added, replace(shape, in_answer=True)
    if form.channels and variables.get("enable_thinking") is False and not conversation.tools:
        # Only the answer's header keeps such a model from reasoning, and it rules out calls.
        return ("" if in_answer else layout.answer_open), replace(shape, in_answer=True)
    if is_open and not is_off:
        return "", replace(shape, in_reasoning=True)
    if tags and not (is_open or is_closed) and is_constrained(conversation):
        # A grammar has to know whether to wait for a closing tag, so the prompt decides.
        thinks = traits.switch and _is_on(variables, traits)
        if thinks or form.channels:
            return tags.open, replace(shape, in_reasoning=True)
    added = closing if is_open else ""
    if is_raw and layout.answer_open and not in_answer:
        return added + layout.answer_open, replace(shape, in_answer=True)
    may_reason = not (is_open or is_closed or is_off)
    return added, replace(shape, in_answer=in_answer, may_reason=may_reason)


def _is_on(variables: Mapping[str, Any], traits: Traits) -> bool:
    return bool(variables.get("enable_thinking", traits.thinks_by_default))


def _as_opened(tags: Reasoning, tail: str) -> Reasoning:
    """A template may have a tag for each effort, as in `<think_fast>`."""
    name = tags.open.strip()[1:-1]
    variant = re.search(rf"<({re.escape(name)}\w+)>$", tail)
    if variant and tags.close == f"</{name}>":
        return replace(tags, open=variant[0], close=f"</{variant[1]}>")
    return tags


def engine_reasoning(
    shape: ReplyShape, budget: int | None, control: ControlTokens, *, has_grammar: bool
) -> requests.Reasoning | None:
    """`budget` is 0 where reasoning is off, for a model whose template cannot turn it off."""
    tags = shape.reasoning
    if tags is None or shape.in_answer:
        return None
    before, after = tags.gaps
    # A grammar starts at the closing tag, and decides what follows it.
    closing = before + tags.close + ("" if has_grammar else after)
    return requests.Reasoning(
        start="" if shape.in_reasoning else tags.open.strip(),
        ends=(tags.close,),
        budget=budget,
        closing=tuple(control.encode_continuation(closing)),
    )
