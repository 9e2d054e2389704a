"""A request's prompts, as tokens: rendered from a conversation, or given as they are."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.chat.prompter import ChatPrompt
from foredraft.chat.reply import CallOutcome, ContentText, ReplyPart
from foredraft.contracts.requests import Grammar, Image, Reasoning


class VerbatimParser:
    outcomes: Sequence[CallOutcome] = ()

    def feed(self, text: str) -> list[ReplyPart]:
        return [ContentText(text)] if text else []

    def finish(self, *, is_cut: bool = False) -> list[ReplyPart]:
        return []


@dataclass(frozen=True)
class PlainPrompt:
    """It has no template, so its reply is all content."""

    tokens: tuple[int, ...]
    # As the client gave it.
    grammar: Grammar | None
    boundaries: tuple[int, ...] = ()
    hints: tuple[tuple[int, ...], ...] = ()
    spelled_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    images: tuple[Image, ...] = ()
    last_user_end: int | None = None
    field_starts: tuple[tuple[int, str], ...] = ()
    reasoning: Reasoning | None = None

    def new_parser(self) -> VerbatimParser:
        return VerbatimParser()


Prompt = ChatPrompt | PlainPrompt


@dataclass(frozen=True)
class Prompts:
    prompts: Sequence[Prompt]
    # What guidance steers each prompt away from, when the request asks for guidance.
    negatives: Sequence[tuple[int, ...]] = ()
