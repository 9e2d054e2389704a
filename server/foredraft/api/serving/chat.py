"""The entry point of every chat dialect: a conversation in, a reply out."""

import dataclasses
import json

from starlette.requests import Request

from foredraft.api.services import Services
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import EngineClient, Prompts, ReplyOptions, wants_guidance
from foredraft.api.serving.fields import GenerationFields
from foredraft.api.serving.idle_prefill import prefill_afterwards
from foredraft.api.serving.reply import Reply
from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.prompter import Prompt


async def start_reply(
    request: Request, fields: GenerationFields, conversation: Conversation, options: ReplyOptions
) -> Reply:
    """Await it before sending headers: it raises the overflow, grammar and limit errors."""
    client = await EngineClient.open_to_generate(request, fields.model)
    conversation = await client.run(prepared, request, client, conversation)
    prompt = await client.run(_prompt, client, conversation, client.context_size)
    negatives = []
    if wants_guidance(fields):
        negative = _negative_conversation(conversation, fields.negative_prompt or "")
        negatives = [
            (await client.run(client.process.prompt, negative, client.context_size)).tokens
        ]
    reply = await client.generate(fields, options, Prompts([prompt], negatives))
    if not options.truncate_prompt:
        prefill_afterwards(client, conversation, reply, request.headers.get("user-agent", ""))
    return reply


async def prompt_tokens(
    request: Request, model_name: str, conversation: Conversation
) -> tuple[int, ...]:
    """Needs only the vocabulary, so it answers at once and loads no weights."""
    client = await EngineClient.open(request, model_name)
    conversation = await client.run(prepared, request, client, conversation)
    return (await client.run(_prompt, client, conversation, None)).tokens


async def prompt_text(request: Request, model_name: str, conversation: Conversation) -> str:
    client = await EngineClient.open(request, model_name)
    conversation = await client.run(prepared, request, client, conversation)
    return await client.run(client.process.text, conversation)


def prepared(request: Request, client: EngineClient, conversation: Conversation) -> Conversation:
    """Checked, and with what the server adds to it. Blocks."""
    _check_limits(conversation)
    system, messages = client.model.recipe.system, conversation.messages
    if system and not any(message.role in ("system", "developer") for message in messages):
        opening = Message("system", system, param="system")
        conversation = dataclasses.replace(conversation, messages=(opening, *messages))
    return Services.of(request).dates.dated(conversation, client.call.cache_salt)


def _prompt(client: EngineClient, conversation: Conversation, size: int | None) -> Prompt:
    prompt = client.process.prompt(conversation, size)
    client.call.notes += prompt.notes
    return prompt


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
