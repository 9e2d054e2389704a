"""Holds one choice's output to a grammar."""

import copy
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.sampling.grammar import LIMITS, compiled, refusal
from foredraft.sampling.grammar_tokenizer import tokenizer_for
from foredraft.sampling.processors import Previewing
from foredraft.sampling.rows import Row
from foredraft.sampling.trigger import Trigger

# For each byte of a bitmask, the highest logit that its eight tokens may have.
_CEILINGS = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"),
    np.float32(np.inf),
    np.float32(-np.inf),
)


class Constraint(Previewing):
    """Drafts are tried on copies of the matcher: its errors are permanent, and a draft's must
    not fail the request."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self._param = grammar.param
        self._end_tokens = vocabulary.end_tokens
        self._tokenizer = tokenizer_for(vocabulary, grammar.param)
        self._matcher = LLMatcher(self._tokenizer, compiled(grammar), log_level=0, limits=LIMITS)
        if self._matcher.is_error():
            raise refusal(grammar, self._matcher.get_error())
        # None once the grammar is in force.
        self._trigger: Trigger | None = None
        self._openers: dict[bytes, list[int] | None] = {}
        if grammar.starts_after:
            self._trigger = Trigger(grammar.starts_after.encode(errors="replace"), vocabulary)

    def copy(self) -> "Constraint":
        """For another choice, without compiling the grammar again."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def process(self, logits: Row) -> None:
        self._mask(logits, self._matcher, self._trigger)
        self._raise_on_error()

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        count, matcher, trigger = self._walk(self._matcher.deep_copy(), ahead)
        if count == len(ahead):
            self._mask(logits, matcher, trigger)

    def commit(self, token: int) -> None:
        if self._trigger is not None:
            self._trigger, rest = self._trigger.after(token)
            if rest:
                self._matcher.consume_tokens(self._opening(rest) or [])
        elif not self._ends(self._matcher, token):
            self._matcher.consume_token(token)
        self._raise_on_error()

    def forced(self) -> list[int]:
        if self._trigger is not None or self._matcher.is_stopped():
            return []
        return self._matcher.deep_copy().compute_ff_tokens()

    def permitted(self, draft: Sequence[int]) -> int:
        return self._walk(self._matcher.deep_copy(), draft)[0] if draft else 0

    def _walk(
        self, matcher: LLMatcher, tokens: Sequence[int]
    ) -> tuple[int, LLMatcher, Trigger | None]:
        """Feeds `matcher` the leading tokens that it allows. Returns their count and the state."""
        trigger = self._trigger
        for count, token in enumerate(tokens):
            if trigger is not None:
                trigger, rest = trigger.after(token)
                if not rest:
                    continue
                opening = self._opening(rest)
                allowed = opening is not None and matcher.consume_tokens(opening)
            elif self._ends(matcher, token):
                allowed = True
            elif token in self._end_tokens:
                # A grammar may name an end token, but `try_consume_tokens` would refuse it.
                named = matcher.compute_bitmask()[token // 8] >> token % 8 & 1
                allowed = bool(named) and matcher.consume_token(token)
            else:
                allowed = not matcher.is_stopped() and matcher.try_consume_tokens([token]) == 1
            if not allowed:
                return count, matcher, trigger
        return len(tokens), matcher, trigger

    def _ends(self, matcher: LLMatcher, token: int) -> bool:
        """The matcher is not told of a proper end: under `ignore_eos` the output goes on."""
        return token in self._end_tokens and matcher.is_accepting()

    def _mask(self, logits: Row, matcher: LLMatcher, trigger: Trigger | None) -> None:
        if trigger is not None:
            overshoots = trigger.overshoots()
            logits[[token for token, rest in overshoots if self._opening(rest) is None]] = -np.inf
            return
        ends = list(self._end_tokens)
        end_logits = logits[ends]
        mask = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        np.minimum(logits, _CEILINGS.take(mask, axis=0).ravel()[: len(logits)], out=logits)
        if matcher.is_accepting():
            logits[ends] = end_logits

    def _opening(self, text: bytes) -> list[int] | None:
        """Tokens that spell `text`, if the grammar can begin with it. Only before it has begun."""
        if text not in self._openers:
            tokens = self._tokenizer.tokenize_bytes(text)
            fits = self._tokenizer.decode_bytes(tokens) == text and (
                self._matcher.deep_copy().validate_tokens(tokens) == len(tokens)
            )
            self._openers[text] = tokens if fits else None
        return self._openers[text]

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise InvalidRequestError(
                f"The output could not be held to {self._param}: {reason}", self._param
            )
