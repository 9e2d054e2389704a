"""The heads while they learn: the pass of `medusa_file`, and its gradients."""

import numpy as np
from numpy.typing import NDArray

from foredraft.llama.heads.medusa import Floats
from foredraft.speculation.drafters.learned.optimizer import Parameter, loss_gradient, sigmoid_of

_DROPOUT = 0.1
# Later heads matter less, and learn from one example in this many.
_LATER_HEADS_STRIDE = 4


class Network:
    """`vocabulary` comes from the target's output layer and stays fixed, which saves examples."""

    def __init__(
        self, inputs: int, inner: int, heads: int, vocabulary: Floats, counts: NDArray[np.int64]
    ) -> None:
        self._random = np.random.default_rng(0)
        self._rank = vocabulary.shape[1]
        self._vocabulary = vocabulary / np.float32(self._rank**0.5)
        first = self._random.standard_normal((2 * inner, inputs), np.float32) * 0.5 / inputs**0.5
        self._gate_up = Parameter(first)
        self._down = Parameter(np.zeros((heads * self._rank, inner), np.float32))
        self._bias = Parameter(np.log(counts + 0.5, dtype=np.float32), decay=0.0)

    def tensors(self) -> dict[str, Floats]:
        gate, up = np.split(self._gate_up.value, 2)
        return {
            "gate": gate,
            "up": up,
            "down": self._down.value,
            "vocabulary": self._vocabulary,
            "vocabulary_bias": self._bias.value,
        }

    def first_guesses(self, inputs: Floats) -> NDArray[np.intp]:
        gate, up = np.split(inputs @ self._gate_up.value.T, 2, axis=1)
        logits = self._logits(gate * sigmoid_of(gate) * up, self._down.value[: self._rank])
        return np.asarray(logits.argmax(axis=1))

    def learn(self, inputs: Floats, labels: NDArray[np.int32], shares: Floats, rate: float) -> None:
        """One step on the cross-entropy. `labels` and `shares` are [examples, heads, labels]."""
        kept = self._random.random(inputs.shape, np.float32) >= _DROPOUT
        inputs = inputs * kept / np.float32(1 - _DROPOUT)
        gate, up = np.split(inputs @ self._gate_up.value.T, 2, axis=1)
        sigmoid = sigmoid_of(gate)
        silu = gate * sigmoid
        inner = silu * up

        d_inner, d_down, d_bias = np.zeros_like(inner), [], np.zeros_like(self._bias.value)
        for head, down in enumerate(np.split(self._down.value, labels.shape[1])):
            rows = slice(len(inputs) // _LATER_HEADS_STRIDE if head else None)
            logits = self._logits(inner[rows], down)
            d_logits = loss_gradient(logits, labels[rows, head], shares[rows, head])
            d_output = d_logits @ self._vocabulary
            d_bias += d_logits.sum(axis=0)
            d_down.append(d_output.T @ inner[rows])
            d_inner[rows] += d_output @ down

        d_gate = d_inner * up * (sigmoid + silu * (1 - sigmoid))
        self._gate_up.descend(np.hstack([d_gate, d_inner * silu]).T @ inputs, rate)
        self._down.descend(np.vstack(d_down), rate)
        self._bias.descend(d_bias, rate)

    def _logits(self, inner: Floats, down: Floats) -> Floats:
        logits = inner @ down.T @ self._vocabulary.T
        logits += self._bias.value
        return logits
