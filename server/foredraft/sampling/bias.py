"""`logit_bias`."""

import math
from collections.abc import Mapping, Sequence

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
