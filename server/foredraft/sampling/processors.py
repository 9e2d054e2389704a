"""What changes a row of logits before it is sampled: biases, bans, penalties and guidance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import numpy as np

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.recipe import SamplingConfig
from foredraft.sampling.rows import LARGEST, Row, Tokens

# Beyond any model's logits, and far from overflowing them.
_LARGEST_BIAS = 1e30
# Past this scale the ranking is that of the difference alone, and float32 would only overflow.
_LARGEST_SCALE = 1e9


class LogitsProcessor(Protocol):
    """One choice's processor. It gets `process`, then `commit`, once for each token generated.

    It never sees a draft, so it may keep any state and needs no way to roll back.
    """

    def process(self, logits: Row) -> Row | None:
        """Changes the row in place, or returns a new one. -inf bans a token."""

    def commit(self, token: int) -> None:
        """Learns which token was sampled from that row."""


class Previewing(ABC):
    """A built-in processor that can also steer a draft model, leaving no trace of it."""

    @abstractmethod
    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        """Does in place what `process` would do after the uncommitted tokens `ahead`."""

    def process(self, logits: Row) -> None:
        self.preview(logits, ())

    def commit(self, token: int) -> None:
        return


class History:
    """A growing list of tokens that reads as an array."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self._buffer = np.array(tokens, dtype=np.intp)
        self._length = len(tokens)

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self._length]

    def append(self, token: int) -> None:
        if self._length == len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * self._length + 64)
        self._buffer[self._length] = token
        self._length += 1


class LogitBias(Previewing):
    def __init__(self, bias: Mapping[int, float], vocabulary_size: int) -> None:
        for token, value in bias.items():
            if not 0 <= token < vocabulary_size:
                raise InvalidRequestError(
                    f"logit_bias names token {token}, but this model's ids run from 0 to "
                    f"{vocabulary_size - 1}.",
                    "logit_bias",
                )
            if math.isnan(value):
                raise InvalidRequestError(
                    f"The logit_bias of token {token} is not a number.", "logit_bias"
                )
        self._tokens = np.array(list(bias), dtype=np.intp)
        self._values = np.array([min(value, _LARGEST_BIAS) for value in bias.values()])

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        logits[self._tokens] += self._values


class AllowedTokens(Previewing):
    def __init__(self, tokens: Collection[int], vocabulary_size: int) -> None:
        self._ceilings = np.full(vocabulary_size, -np.inf, dtype=np.float32)
        self._ceilings[list(tokens)] = np.inf

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        np.minimum(logits, self._ceilings, out=logits)


class BadWords(Previewing):
    """Bans a word's last token where the output ends with its others. The prompt does not count."""

    def __init__(self, words: Collection[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = {len(beginning) for beginning in self._endings}
        self._longest = max(self._lengths)
        self._recent: tuple[int, ...] = ()

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        recent = (*self._recent, *ahead)
        for length in self._lengths:
            if endings := self._endings.get(recent[max(0, len(recent) - length) :]):
                logits[endings] = -np.inf

    def commit(self, token: int) -> None:
        self._recent = (*self._recent, token)[-self._longest - 1 :]


class RepeatPenalty(Previewing):
    """`repeat_penalty`, over the last `repeat_last_n` tokens of the prompt and the output."""

    def __init__(self, config: SamplingConfig, prompt: Sequence[int]) -> None:
        self._penalty = np.float64(config.repeat_penalty)
        self._start = None if config.repeat_last_n == -1 else -config.repeat_last_n
        self._history = History(prompt[self._start :])

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        recent = self._history.tokens[self._start :]
        if ahead:
            recent = np.concatenate([recent, ahead])[self._start :]
        recent = recent[np.isfinite(logits[recent])]
        seen = logits[recent]
        scaled = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        logits[recent] = np.clip(scaled, -LARGEST / 2, LARGEST / 2)

    def commit(self, token: int) -> None:
        self._history.append(token)


class OccurrencePenalty(Previewing):
    """OpenAI's `presence_penalty` and `frequency_penalty`, over the whole output."""

    def __init__(self, config: SamplingConfig, vocabulary_size: int) -> None:
        self._presence = config.presence_penalty
        self._frequency = config.frequency_penalty
        self._counts = np.zeros(vocabulary_size, dtype=np.int32)
        self._distinct = History()

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        seen = self._distinct.tokens
        logits[seen] -= self._presence + self._frequency * self._counts[seen]
        for token in set(ahead):
            presence = 0 if self._counts[token] else self._presence
            logits[token] -= presence + self._frequency * ahead.count(token)

    def commit(self, token: int) -> None:
        if not self._counts[token]:
            self._distinct.append(token)
        self._counts[token] += 1


def guide(logits: Row, negative_logits: Row, scale: float) -> None:
    """Classifier-free guidance: `negative + scale * (logits - negative)`, in place.

    Taking log-softmaxes first, as the formula is often written, would only add a constant.
    """
    push = logits - negative_logits
    push *= np.float32(min(max(scale - 1, -_LARGEST_SCALE), _LARGEST_SCALE))
    finite = np.isfinite(push)
    if not finite.all():
        # A token that either sequence bans has no difference to scale. The model's NaN must show.
        push[~finite & ~np.isnan(negative_logits)] = 0
    logits += push
