"""A conversation to the prompt that a model was trained to answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.chat.conversation import Conversation
from foredraft.chat.parser import ReplyParser
from foredraft.contracts.requests import Grammar
from foredraft.contracts.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChatPrompt:
    """The fields of a `GenerationRequest` that a conversation decides."""

    tokens: tuple[int, ...]
    boundaries: tuple[int, ...]
    hints: tuple[tuple[int, ...], ...]
    spelled_tokens: frozenset[int]
    grammar: Grammar | None
    # Added to the request's own stop strings.
    stop: tuple[str, ...]
    # Makes a parser; each choice needs its own.
    new_parser: Callable[[], ReplyParser]


class Prompter:
    """Made once for a model. It blocks, and is safe to use from several threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str | None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._vocabulary = vocabulary

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        turns = (f"<|im_start|>{m.role}\n{m.content}<|im_end|>\n" for m in conversation.messages)
        tokens = self._vocabulary.encode("".join(turns) + "<|im_start|>assistant\n", special=True)
        return ChatPrompt(
            tuple(tokens), (), (), frozenset(), conversation.response_format, (), ReplyParser
        )
