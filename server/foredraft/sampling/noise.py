"""Gumbel-max sampling, with noise keyed by (seed, choice, position, token id).

Give each token an arrival time T ~ Exp(1). Then -log T is Gumbel noise, and the token with the
highest `logit / temperature - log T` is an exact sample. The times do not depend on the row, so
a draft model that shares them tends to pick the target's token.

Few times are ever computed. The first few hundred arrivals of the whole vocabulary are made in
order, as one Poisson process. Exponentials have no memory, so every other token arrives at the last
of those times plus an Exp(1) of its own. That bounds its noise, and only the tokens whose logit
is high enough to win within the bound are looked at: a few hundred, however flat the row.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.sampling.rows import Row, Tokens, float32_floor

_EARLY_ARRIVALS = 512
# A pass leaves the caches cold, and then each numpy call costs more than its arithmetic.
_POSITIONS_AT_ONCE = 16
# Enough for the current position and a draft of the default length after it.
_BLOCKS_KEPT = 4
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_WORD = (1 << 64) - 1
_ARRIVAL_STEPS = np.arange(2 * _EARLY_ARRIVALS, dtype=np.uint64) * _GOLDEN


def key_of(*parts: int) -> np.uint64:
    """64 bits that depend on every part. Hexadecimal, since `str` refuses very long integers."""
    digest = hashlib.blake2b(",".join(map(hex, parts)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, in place."""
    for shift, factor in _MIXING:
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def token_bits(key: np.uint64, tokens: Tokens) -> NDArray[np.uint64]:
    return scramble(tokens.astype(np.uint64) * _GOLDEN + key)


def _exponentials(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    return -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)


@dataclass(frozen=True, slots=True)
class Noise:
    """The noise of one position."""

    _name: tuple[int, int, int]
    # The first arrivals and their noise, the time of the last one, and the other tokens' key.
    _early_tokens: Tokens
    _early_noise: NDArray[np.float64]
    _horizon: float
    _late_key: np.uint64

    def winner(self, row: Row, top: int, temperature: float, floor: float) -> int:
        """A sample among the tokens whose logit is at least `floor`. `top` is the row's argmax."""
        peak = np.float64(row[top])
        early = row[self._early_tokens]
        scores = np.where(early >= floor, (early - peak) / temperature + self._early_noise, -np.inf)
        best = int(scores.argmax())

        best_score = float(scores[best])
        to_beat = max(best_score, self._late_noise_of(top))
        needed = float(peak) + temperature * (to_beat + math.log(self._horizon))
        (late,) = (row >= max(floor, float32_floor(min(needed, float(peak))))).nonzero()
        if len(late) == 1:
            # Only the peak can arrive late and win, as in most of a real model's rows.
            return top if to_beat > best_score else int(self._early_tokens[best])
        late_scores = (row[late] - peak) / temperature + self._late_noise(late)
        late_best = int(late_scores.argmax())
        if late_scores[late_best] > scores[best]:
            return int(late[late_best])
        return int(self._early_tokens[best])

    def of(self, tokens: Tokens) -> NDArray[np.float64]:
        """What `winner` adds to these few tokens' scores."""
        noise = self._late_noise(tokens)
        # Few of them have arrived early, so this is quicker than comparing all with all.
        places = {token: place for place, token in enumerate(tokens.tolist())}
        early = self._early_tokens.tolist()
        for token in places.keys() & early:
            noise[places[token]] = self._early_noise[early.index(token)]
        return noise

    def second_winner(self, tokens: Tokens, probabilities: NDArray[np.float64]) -> int:
        """A sample among a few tokens, independent of `winner`."""
        times = _exponentials(token_bits(key_of(*self._name, 2), tokens))
        return int(tokens[(probabilities / times).argmax()])

    def _late_noise_of(self, token: int) -> float:
        """`_late_noise` for one token, without the dozen calls into numpy."""
        word = (token * int(_GOLDEN) + int(self._late_key)) & _WORD
        for shift, factor in _MIXING:
            word = (word ^ word >> shift) * factor & _WORD
        word ^= word >> 31
        return -math.log(self._horizon - math.log(((word >> 12) + 0.5) * 2.0**-52))

    def _late_noise(self, tokens: Tokens) -> NDArray[np.float64]:
        return -np.log(self._horizon + _exponentials(token_bits(self._late_key, tokens)))


class NoiseSource:
    """One choice's noise, made a block of positions at a time."""

    def __init__(self, seed: int, choice: int, vocabulary_size: int) -> None:
        self._name = (seed, choice)
        self._size = vocabulary_size
        self._blocks: dict[int, list[Noise]] = {}

    def at(self, position: int) -> Noise:
        number, offset = divmod(position, _POSITIONS_AT_ONCE)
        if number not in self._blocks:
            if len(self._blocks) == _BLOCKS_KEPT:
                del self._blocks[min(self._blocks)]
            self._blocks[number] = self._block(position - offset)
        return self._blocks[number][offset]

    def _block(self, first: int) -> list[Noise]:
        names = [(*self._name, at) for at in range(first, first + _POSITIONS_AT_ONCE)]
        bits = scramble(_ARRIVAL_STEPS + np.array([key_of(*name, 1) for name in names])[:, None])
        times = np.cumsum(_exponentials(bits[:, :_EARLY_ARRIVALS]), axis=1) / self._size
        tokens = (bits[:, _EARLY_ARRIVALS:] % np.uint64(self._size)).astype(np.intp)
        late_keys = [key_of(*name, 0) for name in names]
        return list(map(Noise, names, tokens, -np.log(times), times[:, -1].tolist(), late_keys))
