"""SynthID-Text (Dathathri et al., 2024): tournament sampling, and its mean score.

Each key gives every token a pseudorandom bit, from the `ngram_len - 1` tokens before it. A round
of the tournament favours the tokens whose bit is 1, so marked text has more ones than half.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.recipe import WatermarkConfig
from foredraft.sampling.noise import key_of, scramble, token_bits
from foredraft.sampling.rows import Tokens

# The tournament is held among this many of the likeliest tokens. The rest are unchanged.
CONTESTANTS = 256


class Watermark:
    """Contexts hold output tokens only, because whoever scores a text does not have its prompt."""

    def __init__(self, config: WatermarkConfig) -> None:
        # Mixing in the round keeps the bits independent when a key is given twice.
        self._keys = np.array([[key_of(key, round_)] for round_, key in enumerate(config.keys)])
        self._context_length = config.ngram_len - 1
        self._context: tuple[int, ...] = ()
        self._used: set[np.uint64] = set()

    def bits(self, tokens: Tokens, ahead: Sequence[int] = ()) -> NDArray[np.float64] | None:
        """Shape (keys, tokens). None where the position is not marked.

        A context marks only once: the same bits again would push a repeat to go on repeating.
        """
        context, passed = self._context, set()
        for token in ahead:
            passed.add(context)
            context = (*context, token)[-self._context_length :]
        key = key_of(*context)
        if len(context) < self._context_length or key in self._used or context in passed:
            return None
        return (scramble(token_bits(key, tokens) ^ self._keys) >> np.uint64(63)).astype(np.float64)

    def reweigh(
        self, tokens: Tokens, probabilities: NDArray[np.float64], ahead: Sequence[int] = ()
    ) -> NDArray[np.float64] | None:
        """Each token's probability of winning the tournament. Its mean over keys is its own."""
        bits = self.bits(tokens, ahead)
        if bits is None:
            return None
        for round_bits in bits:
            zeros = max(0.0, 1 - float((probabilities * round_bits).sum()))
            probabilities = probabilities * (round_bits + zeros)
        return probabilities

    def commit(self, token: int) -> None:
        self._used.add(key_of(*self._context))
        self._context = (*self._context, token)[-self._context_length :]


@dataclass(frozen=True)
class WatermarkScore:
    scored_tokens: int
    # The share of ones: 0.5 in unmarked text.
    mean: float
    z_score: float
    # The probability that unmarked text scores as high.
    p_value: float


def score(tokens: Sequence[int], config: WatermarkConfig) -> WatermarkScore:
    watermark = Watermark(config)
    scored = ones = 0
    for token in tokens:
        bits = watermark.bits(np.array([token]))
        if bits is not None:
            scored += 1
            ones += int(bits.sum())
        watermark.commit(token)
    if not scored:
        return WatermarkScore(0, 0.5, 0.0, 1.0)
    flips = scored * len(config.keys)
    z_score = (2 * ones - flips) / math.sqrt(flips)
    # Hoeffding's bound holds for a text of any length, where the normal tail would not.
    p_value = math.exp(-(max(z_score, 0) ** 2) / 2)
    return WatermarkScore(scored, ones / flips, z_score, p_value)
