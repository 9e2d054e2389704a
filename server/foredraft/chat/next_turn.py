"""How a conversation's next prompt should start, before its user has written anything.

Many templates render history anew at a user's turn, as when they drop earlier reasoning.
"""

from dataclasses import replace

from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.prompter import Prompt

_QUESTION = Message("user", "Whatever is asked next", param="the next message")


def next_turn(conversation: Conversation, reply: Message) -> Conversation:
    """The conversation as its client should send it back, with a stand-in for the new message."""
    messages = conversation.messages
    if conversation.continue_last and messages[-1].role == "assistant":
        messages, reply = (
            messages[:-1],
            replace(reply, content=messages[-1].content + reply.content),
        )
    # If a client does send reasoning back and the template keeps it, it is cached already.
    if not any(message.reasoning for message in messages):
        reply = replace(reply, reasoning="")
    return replace(
        conversation,
        messages=(*messages, reply, _QUESTION),
        tool_choice="auto",
        response_format=None,
        continue_last=False,
        add_generation_prompt=True,
    )


def known_length(prompt: Prompt) -> int:
    """How many of the tokens of `next_turn`'s prompt come before the stand-in."""
    return next((start for start, name in prompt.field_starts if name == _QUESTION.param), 0)
