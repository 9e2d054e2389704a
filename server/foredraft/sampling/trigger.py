"""Watches the output for the text after which a grammar starts."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from foredraft.contracts.vocabulary import Vocabulary

# An opening quotation mark, or the start of inline code.
_QUOTING = re.compile(rb"""[ \t\n(](?:["']|`[^`\s]{0,32})\Z""")
# How many bytes before a tag decide whether it is quoted.
QUOTE_BYTES = 34


def is_quoted(before: str | bytes) -> bool:
    """Whether a closing tag after this text is only mentioned. The parser, the budget and a
    grammar all ask, so that they agree on where the reasoning ends."""
    tail = before[-QUOTE_BYTES:]
    return bool(_QUOTING.search(tail.encode(errors="replace") if isinstance(tail, str) else tail))


def past_unquoted(tag: bytes, text: bytes, new: int) -> int | None:
    """The end of the first `tag` that is not quoted, and that the last `new` bytes complete."""
    at = text.find(tag, max(0, len(text) - new - len(tag) + 1))
    while at >= 0 and is_quoted(text[:at]):
        at = text.find(tag, at + 1)
    return at + len(tag) if at >= 0 else None


@dataclass(frozen=True)
class Trigger:
    text: bytes
    vocabulary: Vocabulary
    # The end of the output.
    written: bytes = b""

    def after(self, token: int) -> tuple["Trigger | None", bytes]:
        """The next state; or, if the token completes the text, None and its remaining bytes."""
        piece = self.vocabulary.pieces[token]
        tail = self.written + piece
        if (end := past_unquoted(self.text, tail, len(piece))) is not None:
            return None, tail[end:]
        return replace(self, written=tail[-len(self.text) - QUOTE_BYTES :]), b""

    def overshoots(self) -> tuple[tuple[int, bytes], ...]:
        """The tokens that would complete the text and go on, each with what it goes on with."""
        begun = self.written[-len(self.text) :]
        while begun == self.text or not self.text.startswith(begun):
            begun = begun[1:]
        if is_quoted(self.written[: len(self.written) - len(begun)]):
            return ()
        return _overshoots(replace(self, written=begun))


@lru_cache(maxsize=256)
def _overshoots(trigger: Trigger) -> tuple[tuple[int, bytes], ...]:
    pieces = trigger.vocabulary.pieces
    rests = (
        (token, (trigger.written + pieces[token]).partition(trigger.text)[2])
        for token in _tokens_going_past(Trigger(trigger.text, trigger.vocabulary))
    )
    return tuple((token, rest) for token, rest in rests if rest)


@lru_cache(maxsize=16)
def _tokens_going_past(trigger: Trigger) -> list[int]:
    """One scan of the vocabulary serves every state of a trigger."""
    last = trigger.text[-1]
    return [token for token, piece in enumerate(trigger.vocabulary.pieces) if last in piece[:-1]]
