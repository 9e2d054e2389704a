"""llama.cpp's sampler chain, for requests that use a sampler or an order that only it defines.

Each sampler narrows or reweighs what the one before it left. Tokens that tie stay or go together.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.recipe import DEFAULT_SAMPLERS, SamplingConfig
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.sampling.processors import LogitsProcessor
from foredraft.sampling.rows import (
    COLDEST,
    HOTTEST,
    Row,
    Tokens,
    kth_largest,
    likeliest,
    weights_of,
)

# The infill sampler compares each token with every other, so only this many of the likeliest.
_MERGED = 256


@dataclass(frozen=True)
class _Candidates:
    """The possible tokens, by ascending id."""

    tokens: Tokens
    logits: Row
    # The length of llama.cpp's list, which counts banned tokens until a sampler cuts them off.
    listed: int

    def probabilities(self) -> Row:
        weights = weights_of(self.logits, float(self.logits.max()))
        weights /= weights.sum()
        return weights

    def only(self, kept: NDArray[np.bool_], listed: int = 0) -> "_Candidates":
        places = np.flatnonzero(kept)
        return _Candidates(self.tokens[places], self.logits[places], max(len(places), listed))

    def weighted(self, logits: Row) -> "_Candidates":
        return _Candidates(self.tokens, logits, self.listed).only(logits > -np.inf, self.listed)


def uses_chain(config: SamplingConfig) -> bool:
    """As in llama.cpp, mirostat takes the place of the whole chain."""
    return not config.mirostat and (
        config.samplers is not None
        or config.typical_p < 1
        or config.top_n_sigma > 0
        or (config.xtc_probability > 0 and config.xtc_threshold <= 0.5)
        or config.dynatemp_range > 0
        or config.min_keep > 1
    )


class SamplerChain:
    """`penalties` are the processors behind the names "penalties" and "dry"."""

    def __init__(
        self,
        config: SamplingConfig,
        vocabulary: Vocabulary,
        penalties: Mapping[str, Sequence[LogitsProcessor]],
    ) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._penalties = penalties
        self._row = np.empty(len(vocabulary.pieces), dtype=np.float32)
        # The end tokens that the present row allows.
        self._open_ends: list[int] = []
        self._least = max(config.min_keep, 1)
        names = DEFAULT_SAMPLERS if config.samplers is None else config.samplers
        cold = config.temperature < COLDEST and config.dynatemp_range <= 0
        # A temperature of 0 leaves one token, so nothing after it matters.
        self.greedy = cold and "temperature" in names
        if self.greedy:
            names = names[: names.index("temperature")]
        self._adapts = "adaptive_p" in names and config.adaptive_target >= 0 and not self.greedy
        # The moving average of the sampled tokens' probabilities, and the row that it awaits.
        self._average = config.adaptive_target
        self._unadapted: _Candidates | None = None
        self._samplers: dict[str, Callable[[_Candidates], _Candidates]] = {
            name: sampler
            for name, sampler, is_on in (
                ("top_n_sigma", self._top_n_sigma, config.top_n_sigma > 0),
                ("top_k", self._top_k, config.top_k > 0),
                ("typ_p", self._typical, config.typical_p < 1),
                ("top_p", self._top_p, config.top_p < 1),
                ("min_p", self._min_p, config.min_p > 0),
                ("xtc", self._xtc, config.xtc_probability > 0 and config.xtc_threshold <= 0.5),
                ("temperature", self._temperature, True),
                ("infill", self._infill, True),
            )
            if is_on
        }
        self._names = [name for name in names if name in self._samplers or penalties.get(name)]

    @property
    def reads(self) -> int:
        """How many of a row's highest logits decide the outcome. 0: all."""
        if self._names[:1] == ["top_k"] and "infill" not in self._names:
            return self._config.top_k
        return int(self.greedy and not self._names)

    def apply(self, row: Row, coin: float, *, drafting: bool = False) -> Row:
        """The row to sample from at temperature 1, which is valid until the next call.

        `coin` is uniform from 0 to 1, and decides whether XTC acts.
        """
        tokens = np.flatnonzero(row > -np.inf)
        left = _Candidates(tokens, row[tokens], len(row))
        self._open_ends = [end for end in sorted(self._vocabulary.end_tokens) if row[end] > -np.inf]
        for name in self._names:
            if name not in self._penalties:
                if name != "xtc" or coin < self._config.xtc_probability:
                    left = self._samplers[name](left)
            elif not drafting:
                spread = self._spread(left)
                for processor in self._penalties[name]:
                    processor.process(spread)
                left = left.weighted(spread[left.tokens])
        if self._adapts:
            self._unadapted = None if drafting else left
            left = self._adaptive_p(left)
        return self._spread(left)

    def commit(self, token: int) -> None:
        for processors in self._penalties.values():
            for processor in processors:
                processor.commit(token)
        if self._unadapted:
            left, decay = self._unadapted, self._config.adaptive_decay
            probability = float(left.probabilities()[left.tokens == token].sum())
            self._average = decay * self._average + (1 - decay) * probability
            self._unadapted = None

    def _spread(self, left: _Candidates) -> Row:
        self._row.fill(-np.inf)
        self._row[left.tokens] = left.logits
        return self._row

    def _top_n_sigma(self, left: _Candidates) -> _Candidates:
        deviation = left.logits.std(dtype=np.float64)
        floor = left.logits.max() - self._config.top_n_sigma * deviation
        return left.only(left.logits >= floor, left.listed)

    def _top_k(self, left: _Candidates) -> _Candidates:
        k = self._config.top_k
        return left.only(left.logits >= kth_largest(left.logits, k), min(k, left.listed))

    def _typical(self, left: _Candidates) -> _Candidates:
        probabilities = left.probabilities()
        closeness = -np.abs(left.logits - _mean(left.logits, probabilities))
        return self._until(left, closeness, probabilities, self._config.typical_p)

    def _top_p(self, left: _Candidates) -> _Candidates:
        return self._until(left, left.logits, left.probabilities(), self._config.top_p)

    def _min_p(self, left: _Candidates) -> _Candidates:
        floor = float(left.logits.max()) + math.log(self._config.min_p)
        return self._down_to(left, left.logits, floor)

    def _until(self, left: _Candidates, ranks: Row, probabilities: Row, mass: float) -> _Candidates:
        """Keeps the highest ranks up to this probability. Few are sorted, if few will do."""
        count = 256
        while True:
            order = likeliest(ranks, count)
            totals = np.cumsum(probabilities[order], dtype=np.float64)
            if totals[-1] >= mass or count >= len(ranks):
                last = order[min(int(np.searchsorted(totals, mass)), len(order) - 1)]
                return self._down_to(left, ranks, float(ranks[last]))
            count *= 16

    def _down_to(self, left: _Candidates, ranks: Row, floor: float) -> _Candidates:
        floor = min(floor, kth_largest(ranks, self._least))
        return left.only(ranks >= floor, min(self._least, left.listed))

    def _xtc(self, left: _Candidates) -> _Candidates:
        """Of the tokens above the threshold, only the least likely stays."""
        likely = left.logits[left.probabilities() >= self._config.xtc_threshold]
        kept = left.logits <= likely.min(initial=np.inf)
        listed = left.listed - int(np.count_nonzero(~kept))
        return left.only(kept, listed) if listed >= self._least else left

    def _temperature(self, left: _Candidates) -> _Candidates:
        config, logits = self._config, left.logits - left.logits.max()
        temperature, spread = min(config.temperature, HOTTEST), min(config.dynatemp_range, HOTTEST)
        if spread > 0 and left.listed > 1:
            probabilities = left.probabilities()
            entropy = -math.log(probabilities.max()) - _mean(logits, probabilities)
            share = min(max(entropy / math.log(left.listed), 0), 1) ** config.dynatemp_exponent
            coldest = max(0, temperature - spread)
            temperature = coldest + (temperature + spread - coldest) * share
        return left.weighted(logits / np.float32(max(temperature, COLDEST)))

    def _adaptive_p(self, left: _Candidates) -> _Candidates:
        """Favours a probability that brings the moving average back to the target."""
        aim = min(max(2 * self._config.adaptive_target - self._average, 0), 1)
        distance = np.abs(left.probabilities() - np.float32(aim)) / np.float32(0.3)
        return left.weighted(np.float32(-10) * distance * distance / (np.float32(1) + distance))

    def _infill(self, left: _Candidates) -> _Candidates:
        """Ends the text unless a continuation is likely, and pools tokens that begin alike."""
        probabilities, vocabulary = left.probabilities(), self._vocabulary
        ends = np.isin(left.tokens, list(vocabulary.end_tokens))
        if 3 * float(probabilities[ends].sum()) * left.listed > probabilities[~ends].sum():
            return left.only(ends)
        pieces = {
            place: vocabulary.pieces[left.tokens[place]]
            for place in likeliest(left.logits, _MERGED).tolist()
            if not ends[place]
        }
        for short, long in product(pieces, repeat=2):
            alike = short != long and pieces[short] and pieces[long].startswith(pieces[short])
            if alike and probabilities[short] and probabilities[long]:
                stays, goes = sorted((short, long), key=lambda place: -probabilities[place])
                probabilities[stays] += probabilities[goes]
                probabilities[goes] = 0
        likely = ~ends & (probabilities >= 0.2)
        if not likely.any():
            # llama.cpp writes an end token here, which a grammar or `ignore_eos` may forbid.
            end = np.array(self._open_ends[:1], dtype=np.intp)
            return _Candidates(end, np.zeros(1, np.float32), 1) if len(end) else left
        share = probabilities / probabilities[likely | ends].sum()
        kept = ends | (likely & (share >= 1 / (np.count_nonzero(likely) + 1)))
        return left.only(kept) if kept.any() else left.only(likely)


def _mean(logits: Row, probabilities: Row) -> float:
    return float((logits * probabilities).sum(dtype=np.float64))
