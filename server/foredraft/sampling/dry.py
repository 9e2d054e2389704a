"""DRY ("don't repeat yourself"): a penalty on the token that would extend a repeated passage."""

from collections.abc import Sequence

import numpy as np

from foredraft.contracts.recipe import SamplingConfig
from foredraft.sampling.processors import History
from foredraft.sampling.rows import Row

# A repeat that lies wholly inside the prompt counts up to this length, which bounds the set-up.
_PROMPT_TAIL = 256
_LARGEST_PENALTY = 1e30


class Dry:
    """After a repeat of n tokens, its next token loses `multiplier * base ** (n - allowed)`."""

    def __init__(
        self, config: SamplingConfig, prompt: Sequence[int], pieces: Sequence[bytes]
    ) -> None:
        self._config = config
        self._pieces = pieces
        self._breakers = [
            text.encode(errors="replace") for text in config.dry_sequence_breakers if text
        ]
        self._tail_length = max(map(len, self._breakers), default=0)
        self._tail = b""
        self._history = History(prompt[:-_PROMPT_TAIL])
        # The last `lengths[i]` tokens also stood just before position `consumers[i]`.
        self._followers = self._lengths = np.empty(0, dtype=np.intp)
        for token in prompt[-_PROMPT_TAIL:]:
            self.commit(token)

    def process(self, logits: Row) -> None:
        config = self._config
        long = self._lengths >= config.dry_allowed_length
        if not long.any():
            return
        tokens, places = np.unique(self._history.tokens[self._followers[long]], return_inverse=True)
        longest = np.zeros(len(tokens), dtype=np.intp)
        np.maximum.at(longest, places, self._lengths[long])
        penalties = config.dry_multiplier * config.dry_base ** (longest - config.dry_allowed_length)
        penalties[[self._breaks(b"", token) for token in tokens.tolist()]] = 0
        logits[tokens] -= np.minimum(penalties, _LARGEST_PENALTY)

    def commit(self, token: int) -> None:
        earlier = self._history.tokens
        window = self._config.dry_penalty_last_n
        start = 0 if window == -1 else max(0, len(earlier) + 1 - window)
        if self._breaks(self._tail, token):
            start = len(earlier)
        matches = start + np.flatnonzero(earlier[start:] == token)
        lengths = np.ones(len(matches), dtype=np.intp)
        if len(self._followers):
            places = np.searchsorted(self._followers, matches).clip(max=len(self._followers) - 1)
            lengths += np.where(self._followers[places] == matches, self._lengths[places], 0)
        self._followers = matches + 1
        self._lengths = np.minimum(lengths, self._followers - start)
        self._history.append(token)
        self._tail = (self._tail + self._pieces[token])[-self._tail_length - 1 :]

    def _breaks(self, before: bytes, token: int) -> bool:
        """Whether a sequence breaker ends inside this token."""
        text = before + self._pieces[token]
        return any(
            text.find(breaker, max(0, len(before) - len(breaker) + 1)) >= 0
            for breaker in self._breakers
        )
