"""A growing list of tokens that reads as an array."""

from collections.abc import Sequence

import numpy as np

from foredraft.sampling.rows import Tokens


class History:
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
