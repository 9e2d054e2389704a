"""`logit_bias`, and vLLM's `allowed_token_ids` and `bad_words`."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from foredraft.contracts.errors import InvalidRequestError
from foredraft.sampling.rows import Row

# Beyond any model's logits, and far from overflowing them.
_LARGEST_BIAS = 1e30


class LogitBias:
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

    def process(self, logits: Row) -> None:
        self.preview(logits, ())

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        logits[self._tokens] += self._values

    def commit(self, token: int) -> None:
        pass


class AllowedTokens:
    def __init__(self, tokens: Collection[int], vocabulary_size: int) -> None:
        self._ceilings = np.full(vocabulary_size, -np.inf, dtype=np.float32)
        self._ceilings[list(tokens)] = np.inf

    def process(self, logits: Row) -> None:
        self.preview(logits, ())

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        np.minimum(logits, self._ceilings, out=logits)

    def commit(self, token: int) -> None:
        pass


class BadWords:
    """Bans a word's last token where the output ends with its others. The prompt does not count."""

    def __init__(self, words: Collection[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = {len(beginning) for beginning in self._endings}
        self._longest = max(self._lengths)
        self._recent: tuple[int, ...] = ()

    def process(self, logits: Row) -> None:
        self.preview(logits, ())

    def preview(self, logits: Row, ahead: Sequence[int]) -> None:
        recent = (*self._recent, *ahead)
        for length in self._lengths:
            if endings := self._endings.get(recent[max(0, len(recent) - length) :]):
                logits[endings] = -np.inf

    def commit(self, token: int) -> None:
        self._recent = (*self._recent, token)[-self._longest - 1 :]
