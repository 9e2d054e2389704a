"""The entry point of every chat dialect: a conversation in, a reply out."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.requests import Request

from foredraft.api import generating, limits
from foredraft.api.call import Call
from foredraft.api.fields import GenerationFields
from foredraft.api.generating import ReplyOptions
from foredraft.api.prompts import Prompts
from foredraft.api.reply import Reply
from foredraft.api.services import Services
from foredraft.chat.conversation import Conversation, Message, Omitted
from foredraft.chat.process import PromptProcess
from foredraft.workers.opening import OpenModel

T = TypeVar("T")


async def start_reply(
    request: Request, fields: GenerationFields, conversation: Conversation, options: ReplyOptions
) -> Reply:
    """Await it before sending headers: it raises the overflow, grammar and limit errors."""
    tokenizing = Services.of(request).tokenizing

    def tokenize(model: OpenModel) -> Prompts:
        prepared = _prepared(request, model, conversation)
        process, size = tokenizing.process(model), generating.context_size(request, model)
        prompt = process.prompt(prepared, size)
        Call.of(request.scope).notes += prompt.notes
        if not generating.wants_guidance(fields):
            return Prompts([prompt])
        negative = _negative_conversation(prepared, fields.negative_prompt or "")
        return Prompts([prompt], [process.prompt(negative, size).tokens])

    return await generating.start(request, fields, options, tokenize)


async def prompt_tokens(
    request: Request, model_name: str, conversation: Conversation
) -> tuple[int, ...]:
    """Needs only the vocabulary, so it answers at once and loads no weights."""
    prompt = await _ask(request, model_name, conversation, PromptProcess.prompt)
    Call.of(request.scope).notes += prompt.notes
    return prompt.tokens


async def prompt_text(request: Request, model_name: str, conversation: Conversation) -> str:
    return await _ask(request, model_name, conversation, PromptProcess.text)


async def _ask(
    request: Request,
    model_name: str,
    conversation: Conversation,
    method: Callable[[PromptProcess, Conversation], T],
) -> T:
    model = await generating.open_model(request, model_name)

    def work() -> T:
        prepared = _prepared(request, model, conversation)
        return method(Services.of(request).tokenizing.process(model), prepared)

    return await generating.in_thread(request, work)


def _prepared(request: Request, model: OpenModel, conversation: Conversation) -> Conversation:
    _check_limits(conversation)
    Call.of(request.scope).notes += _omission_notes(conversation.omitted)
    if not conversation.reasoning_is_opt_in:
        return conversation
    switch = Services.of(request).tokenizing.process(model).traits.switch
    given = {**model.recipe.recipe_options.chat_template_kwargs, **conversation.template_kwargs}
    if given.keys() & {"enable_thinking", "reasoning_effort", *(switch.on if switch else ())}:
        return conversation
    off = {**conversation.template_kwargs, "enable_thinking": False}
    return dataclasses.replace(conversation, template_kwargs=off)


def _omission_notes(omitted: Sequence[Omitted]) -> list[str]:
    """One for each kind, since a long history repeats them. Only a plain name is logged."""
    by_kind: dict[str, list[str]] = {}
    for each in omitted:
        kind = each.kind if re.fullmatch("[a-z0-9_]{1,64}", each.kind) else "unknown"
        by_kind.setdefault(kind, []).append(each.param)
    return [
        f"{first}{f' and {len(more)} more' if more else ''}: left out: its type is {kind}"
        for kind, (first, *more) in by_kind.items()
    ]


def _negative_conversation(conversation: Conversation, text: str) -> Conversation:
    """The negative prompt is a user's turn, so that both sequences go on as an assistant's."""
    begun = conversation.messages[-1:] if conversation.continue_last else ()
    return dataclasses.replace(
        conversation,
        messages=(Message("user", text), *begun),
        tools=(),
        tool_choice="auto",
        response_format=None,
    )


def _check_limits(conversation: Conversation) -> None:
    limits.check(len(conversation.messages), limits.MESSAGES, "messages", "messages")
    limits.check(len(conversation.tools), limits.TOOLS, "tools", "tools")
    sizes = [len(json.dumps(tool.parameters)) for tool in conversation.tools]
    limits.check(max(sizes, default=0), limits.SCHEMA_BYTES, "bytes in one schema", "tools")
    limits.check(sum(sizes), limits.TOOLS_BYTES, "bytes of schemas", "tools")
    if (grammar := conversation.response_format) is not None:
        limits.check(len(grammar.source), limits.SCHEMA_BYTES, "bytes of schema", grammar.param)
