"""Tells a model, once a reply has ended, how its conversation's next prompt should start."""

import asyncio
from contextlib import suppress

from foredraft.api.serving.engine_client import EngineClient
from foredraft.api.serving.reply import Reply
from foredraft.chat.conversation import Conversation
from foredraft.chat.next_turn import known_length, next_turn
from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.requests import IdlePrefillRequest

# The event loop holds only weak references to tasks.
_tasks: set[asyncio.Task[None]] = set()


def prefill_afterwards(
    client: EngineClient, conversation: Conversation, reply: Reply, user_agent: str
) -> None:
    request = client.call.generations[-1].request
    is_wanted = client.model.recipe.recipe_options.idle_prefill and request.cache_prompt
    # Nobody knows which of several choices the client will keep.
    if is_wanted and reply.choices == 1:
        task = asyncio.create_task(_predict(client, conversation, reply, user_agent))
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)


async def _predict(
    client: EngineClient, conversation: Conversation, reply: Reply, user_agent: str
) -> None:
    generation = client.call.generations[-1]
    await client.call.ended.wait()
    await generation.ended.wait()
    message, request = reply.message(0), generation.request
    if message.tool_calls or not reply.stats.completion_tokens:
        return
    # A prompt that is too long, or a queue that is full, is for the real turn to report.
    with suppress(ForedraftError):
        following = next_turn(conversation, message)
        prompt = await client.run(client.process.prompt, following, client.context_size)
        length = known_length(prompt)
        predicted = IdlePrefillRequest(
            f"{request.id}-next",
            prompt.tokens[: length + 1],
            speculation=request.speculation,
            max_tokens=0,
            images=prompt.images,
            cache_salt=request.cache_salt,
            boundaries=tuple(end for end in prompt.boundaries if end <= length),
            client=user_agent[:200],
        )
        if length:
            client.call.pool.prefill_when_idle(client.model, predicted)
