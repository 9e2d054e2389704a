"""The entry point of every chat dialect: a conversation in, a reply out."""

import dataclasses
import json
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from foredraft.api.http.call import Call
from foredraft.api.services import Services
from foredraft.api.serving import engine_client, limits
from foredraft.api.serving.engine_client import ReplyOptions
from foredraft.api.serving.fields import GenerationFields
from foredraft.api.serving.prompts import Prompts
from foredraft.api.serving.reply import Reply
from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.process import PromptProcess
from foredraft.workers.open_model import OpenModel

T = TypeVar("T")


async def start_reply(
    request: Request, fields: GenerationFields, conversation: Conversation, options: ReplyOptions
) -> Reply:
    """Await it before sending headers: it raises the overflow, grammar and limit errors."""
    tokenizing = Services.of(request).tokenizing

    def tokenize(model: OpenModel) -> Prompts:
        _check_limits(conversation)
        process, size = tokenizing.process(model), engine_client.context_size(request, model)
        prompt = process.prompt(conversation, size)
        Call.of(request.scope).notes += prompt.notes
        if not engine_client.wants_guidance(fields):
            return Prompts([prompt])
        negative = _negative_conversation(conversation, fields.negative_prompt or "")
        return Prompts([prompt], [process.prompt(negative, size).tokens])

    return await engine_client.start(request, fields, options, tokenize)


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
    model = await engine_client.open_model(request, model_name)

    def work() -> T:
        _check_limits(conversation)
        return method(Services.of(request).tokenizing.process(model), conversation)

    return await engine_client.in_thread(request, work)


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
