"""Watches the output for the text after which a grammar starts."""

from dataclasses import dataclass
from functools import lru_cache

from foredraft.contracts.vocabulary import Vocabulary


@dataclass(frozen=True)
class Trigger:
    text: bytes
    vocabulary: Vocabulary
    # The longest start of `text` that the output ends with.
    written: bytes = b""

    def after(self, token: int) -> tuple["Trigger | None", bytes]:
        """The next state; or, if the token completes the text, None and its remaining bytes."""
        tail = self.written + self.vocabulary.pieces[token]
        _, found, rest = tail.partition(self.text)
        if found:
            return None, rest
        while not self.text.startswith(tail):
            tail = tail[1:]
        return Trigger(self.text, self.vocabulary, tail), b""

    def overshoots(self) -> tuple[tuple[int, bytes], ...]:
        """The tokens that would complete the text and go on, each with what it goes on with."""
        return _overshoots(self)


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
