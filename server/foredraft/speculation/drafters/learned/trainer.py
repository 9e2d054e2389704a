"""Fits a head to examples, in pieces of work that are short enough to give way to a request."""

from collections.abc import Generator

import numpy as np
from numpy.typing import NDArray

from foredraft.speculation.drafters.learned.basis import RANK, Basis
from foredraft.speculation.drafters.learned.examples import PROBES, Examples
from foredraft.speculation.drafters.learned.head import (
    EARLIER,
    INNER,
    INPUT,
    LAG_VALUE,
    LAGS,
    MATRICES,
    MOST_LAG,
    Frame,
)
from foredraft.speculation.drafters.learned.optimizer import (
    Floats,
    Parameter,
    loss_gradient,
    sigmoid_of,
)

BATCH = 96
_VOCABULARY = 4096
_DROPOUT = 0.3
# The shares of the examples that are shown with each lag. The rest are shown without a state.
_LAG_SHARES = (0.65, 0.2, 0.1)
# The head is the mean of the weights over about this many steps.
_AVERAGED_STEPS = 150
_MEASURED_EXAMPLES = 1024
# In logits: a direction in which states vary less than this holds only rounding.
_LEAST_SPREAD = 0.05


def first_weights() -> dict[str, Floats]:
    weights = {name: np.zeros(shape, np.float32) for name, shape in MATRICES.items()}
    noise = np.random.default_rng(0).standard_normal((2 * INNER, INPUT), np.float32)
    weights["first"][: 2 * INNER] = noise * 0.5 / INPUT**0.5
    return weights


def frame_of(examples: Examples, counts: Floats, basis: Basis) -> Generator[None, None, Frame]:
    """`counts` has, for each token, the sum of its shares as a label."""
    common = np.argpartition(-counts, min(_VOCABULARY, len(counts)) - 1)[:_VOCABULARY]
    tokens = np.sort(common).astype(np.int32)
    vocabulary = (yield from basis.embeddings(tokens)) / np.float32(RANK**0.5)
    yield
    numbers = np.linspace(examples.oldest, examples.total - 1, _MEASURED_EXAMPLES).astype(np.int64)
    probed = examples.read("probed", numbers).astype(np.float32)
    probed = probed[probed.any(axis=1)] if probed.any() else np.zeros((1, PROBES), np.float32)
    mean, projection = probed.mean(axis=0), basis.arrays["projection"]
    spread = np.maximum(((probed - mean) @ projection.T).std(axis=0), _LEAST_SPREAD)
    bias = np.log(counts[tokens] + 0.2, dtype=np.float32)
    return Frame(tokens, vocabulary, bias, mean, projection / spread[:, None])


class Trainer:
    def __init__(self, basis: Basis, weights: dict[str, Floats], *, trained: bool) -> None:
        self.weights = {name: value.copy() for name, value in weights.items()}
        self._basis = basis
        self._parameters = {name: Parameter(value.copy()) for name, value in weights.items()}
        self._random = np.random.default_rng(0)
        self._steps = _AVERAGED_STEPS * trained

    def learn(
        self, examples: Examples, numbers: NDArray[np.int64], frame: Frame, rate: float
    ) -> Generator[None, None, None]:
        """One step on these examples."""
        labels, shares = examples.read("labels", numbers), examples.read("shares", numbers)
        places = np.searchsorted(frame.tokens, labels).clip(max=len(frame.tokens) - 1)
        shares = (shares * (frame.tokens[places] == labels)).astype(np.float32)
        inputs = yield from self._inputs(examples, numbers, frame)
        first, down = self._parameters["first"], self._parameters["down"]
        gate, up, skip = np.split(inputs @ first.value.T, [INNER, 2 * INNER], axis=1)
        sigmoid = sigmoid_of(gate)
        silu = gate * sigmoid
        logits = ((silu * up) @ down.value.T + skip) @ frame.vocabulary.T + frame.bias
        yield
        d_output = loss_gradient(logits, places.astype(np.int32), shares) @ frame.vocabulary
        d_inner = d_output @ down.value
        d_gate = d_inner * up * (sigmoid + silu * (1 - sigmoid))
        yield
        first.descend(np.hstack([d_gate, d_inner * silu, d_output]).T @ inputs, rate)
        down.descend(d_output.T @ (silu * up), rate)
        self._steps += 1
        if self._steps % 4 == 0:
            share = np.float32(min(1, 4 / min(self._steps / 4, _AVERAGED_STEPS)))
            for name, mean in self.weights.items():
                mean += share * (self._parameters[name].value - mean)
        yield

    def _inputs(
        self, examples: Examples, numbers: NDArray[np.int64], frame: Frame
    ) -> Generator[None, None, Floats]:
        wanted = np.searchsorted(np.cumsum(_LAG_SHARES), self._random.random(len(numbers)))
        sources, lags = numbers.copy(), np.zeros(len(numbers), np.intp)
        for lag in range(MOST_LAG):
            parents = examples.read("parents", sources)
            goes_back = (wanted > lag) & (parents >= examples.oldest)
            sources[goes_back], lags[goes_back] = parents[goes_back], lag + 1
        probed = examples.read("probed", sources).astype(np.float32)
        has_state = probed.any(axis=1) & (wanted <= MOST_LAG)
        states = (probed - frame.mean) @ frame.projection.T * has_state[:, None]
        embedded = yield from self._basis.embeddings(examples.read("contexts", numbers)[:, :2])
        inputs = np.hstack([states, embedded[:, 0], embedded[:, 1, :EARLIER]])
        inputs *= (self._random.random(inputs.shape, np.float32) >= _DROPOUT) / np.float32(
            1 - _DROPOUT
        )
        one_hot = np.eye(LAGS, dtype=np.float32)[np.where(has_state, lags, -1)]
        return np.hstack([inputs, LAG_VALUE * one_hot])
