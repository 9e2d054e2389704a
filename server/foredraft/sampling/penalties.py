"""The penalties on tokens that have already appeared."""

from collections.abc import Sequence

import numpy as np

from foredraft.contracts.recipe import SamplingConfig
from foredraft.sampling.history import History
from foredraft.sampling.rows import LARGEST, Row


class RepeatPenalty:
    """`repeat_penalty`, over the last `repeat_last_n` tokens of the prompt and the output."""

    def __init__(self, config: SamplingConfig, prompt: Sequence[int]) -> None:
        self._penalty = np.float64(config.repeat_penalty)
        self._start = None if config.repeat_last_n == -1 else -config.repeat_last_n
        self._history = History(prompt[self._start :])

    def process(self, logits: Row) -> None:
        self.preview(logits, ())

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


class OccurrencePenalty:
    """OpenAI's `presence_penalty` and `frequency_penalty`, over the whole output."""

    def __init__(self, config: SamplingConfig, vocabulary_size: int) -> None:
        self._presence = config.presence_penalty
        self._frequency = config.frequency_penalty
        self._counts = np.zeros(vocabulary_size, dtype=np.int32)
        self._distinct = History()

    def process(self, logits: Row) -> None:
        self.preview(logits, ())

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
