"""The earlier turns of an Ollama request: those that `context` holds, and those that must go.

Ollama's clients send their whole history for ever, and rely on the server to drop the oldest.
Turns go in steps, at places that depend only on what precedes them. The next requests then begin
as this one does, and find it in the prefix cache.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile

from foredraft.api.serving.engine_client import EngineClient, check_tokens
from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.prompter import Prompt
from foredraft.contracts.errors import ContextOverflowError
from foredraft.workers.process.messages import CountImageTokens

# A step is about this part of the context, and so is the room that is kept for a reply.
_PARTS = 8
_BYTES_A_TOKEN = 4


def longest_prompt(context_size: int, max_tokens: int | None) -> int:
    """Ollama makes room while it writes. Here the room must be there before."""
    room = context_size // _PARTS
    return context_size - (min(room, max_tokens) if max_tokens and max_tokens > 0 else room)


async def without_oldest(
    client: EngineClient, conversation: Conversation, longest: int
) -> Conversation:
    """System messages stay, as do the last user message and the last turn."""
    kept = await client.run(_without_oldest, client, conversation, longest, {})
    # Only the images whose text stays are measured.
    if counts := await image_tokens(client, kept):
        return await client.run(_without_oldest, client, conversation, longest, counts)
    return kept


async def image_tokens(client: EngineClient, conversation: Conversation) -> dict[str, int]:
    """By each image's `param`. It loads the model if there are any."""
    if not (client.model.spec.mmproj_path and any(each.images for each in conversation.messages)):
        return {}
    prompt = await client.run(client.process.prompt, conversation, client.context_size)
    command = CountImageTokens(client.call.id, prompt.images, client.call.cache_salt)
    return await client.call.pool.count_image_tokens(client.model, command, client.call.caller)


def _without_oldest(
    client: EngineClient, conversation: Conversation, longest: int, counts: Mapping[str, int]
) -> Conversation:
    messages, size = conversation.messages, client.context_size
    question = max((at for at, each in enumerate(messages) if each.role == "user"), default=-1)
    starts = [
        at
        for at, each in enumerate(messages)
        if each.role == "user" or (each.role == "assistant" and at > question)
    ]

    def kept(start: int) -> Conversation:
        early = [
            each
            for at, each in enumerate(messages[:start])
            if each.role in ("system", "developer") or at == question
        ]
        return replace(conversation, messages=(*early, *messages[start:]))

    def fits(start: int) -> bool:
        try:
            prompt = client.process.prompt(kept(start), size)
        except ContextOverflowError:
            return False
        images = sum(counts.get(image.param, 0) for image in prompt.images)
        return len(prompt.tokens) + images <= longest

    if not starts or fits(0):
        return conversation
    offsets = [0, *accumulate(_estimated_tokens(each, size) for each in messages)]
    steps = [starts[at] for at in _steps([offsets[start] for start in starts], size)]
    return kept(steps[bisect_left(steps, True, hi=len(steps) - 1, key=fits)])


def after_context(
    client: EngineClient, conversation: Conversation, context: Sequence[int], longest: int | None
) -> tuple[Prompt, int]:
    """The prompt that goes on from `context`, and how many of its tokens were dropped. Blocks."""
    check_tokens(context, client.model, "context")
    vocabulary, size = client.model.vocabulary, client.context_size
    earlier = vocabulary.decode(context)
    new = [m for m in conversation.messages if m.role != "system" or m.content not in earlier]

    def after(answer: str) -> Prompt:
        turns = (Message("user", "?"), Message("assistant", answer), *new)
        return client.process.prompt(replace(conversation, messages=turns), size)

    # What follows any answer is the end of that turn, and the new one.
    prompt, other = after("a"), after("b")
    pairs = zip(reversed(prompt.tokens), reversed(other.tokens), strict=False)
    turn = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    ends = [at + 1 for at, token in enumerate(context) if token in vocabulary.end_tokens]
    kept = list(context)
    if longest is not None and len(context) + turn > longest and len(ends) > 2:
        # The first message stays, and the others go in pairs.
        steps = [ends[2::2][at] for at in _steps(ends[2::2], size)]
        least = ends[0] + len(context) + turn - longest
        del kept[ends[0] : steps[bisect_left(steps, least, hi=len(steps) - 1)]]
    start = len(prompt.tokens) - turn
    shift = len(kept) - start
    joined = replace(
        prompt,
        tokens=(*kept, *prompt.tokens[start:]),
        field_starts=((0, "context"), (len(kept), "prompt")),
        images=tuple(replace(each, position=each.position + shift) for each in prompt.images),
        boundaries=tuple(each + shift for each in prompt.boundaries if each > start),
        last_user_end=prompt.last_user_end and prompt.last_user_end + shift,
    )
    return joined, len(context) - len(kept)


def _steps(offsets: Sequence[int], context_size: int) -> list[int]:
    """The indexes of the first offset in each step, and of the last one."""
    step = max(context_size // _PARTS, 1)
    firsts = {offset // step: at for at, offset in reversed(list(enumerate(offsets)))}
    return sorted({*firsts.values(), len(offsets) - 1})


def _estimated_tokens(message: Message, context_size: int) -> int:
    """An image counts as a whole step, since its own size is known only while it stays."""
    texts = (message.content, message.reasoning, *(call.arguments for call in message.tool_calls))
    size = sum(len(text.encode()) for text in texts)
    return size // _BYTES_A_TOKEN + 1 + len(message.images) * (context_size // _PARTS)
