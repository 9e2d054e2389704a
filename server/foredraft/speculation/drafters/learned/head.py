"""A small network that says which token follows a context, from the target's last state.

    input  = the state, the last token's embedding, the start of the one before, and the lag
    inner  = silu(gate @ input) * (up @ input)
    logits = embeddings[tokens] @ (down @ inner + skip @ input) + bias

The lag is how many of the context's tokens came after the one that was sampled from the state.
"""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.llama.kernels.graph import Graph, Type, encode, stock_device, view_of
from foredraft.speculation.drafters.learned.basis import RANK, STATE, Basis
from foredraft.speculation.drafters.learned.examples import PROBES
from foredraft.speculation.drafters.learned.optimizer import Floats

INNER, EARLIER, MOST_LAG = 512, 64, 2
# The lag is one-hot, in a whole block of a quantized row. Its last place means "no state".
LAGS = 32
INPUT = STATE + RANK + EARLIER + LAGS
LAG_VALUE = 4.0
MATRICES = {"first": (2 * INNER + RANK, INPUT), "down": (RANK, INNER)}


@dataclass(frozen=True)
class Frame:
    """What is worked out from the examples, and not trained."""

    # The common tokens, which alone the head can name, their embeddings and their log shares.
    tokens: NDArray[np.int32]
    vocabulary: Floats
    bias: Floats
    # state = projection @ (probed - mean)
    mean: Floats
    projection: Floats

    def check(self, vocabulary_size: int) -> None:
        """Raises `ValueError` for what ggml would abort on."""
        count, floats = len(self.tokens), (self.vocabulary, self.bias, self.mean, self.projection)
        if (
            [each.shape for each in floats] != [(count, RANK), (count,), (PROBES,), (STATE, PROBES)]
            or any(each.dtype != np.float32 for each in floats)
            or not 0 <= self.tokens.min() <= self.tokens.max() < vocabulary_size
        ):
            raise ValueError("its head does not fit together")


class Head:
    """It runs in ggml, quantized and on one thread."""

    def __init__(self, basis: Basis, frame: Frame, weights: dict[str, Floats]) -> None:
        self.frame, self._basis = frame, basis
        # Of each token in the frame, or else -1. Those beyond the last entry have none either.
        self.places = np.full(frame.tokens.max() + 2, -1, np.int16)
        self.places[frame.tokens] = range(len(frame.tokens))
        # Our own kernels would count this graph against the target's batch invariance.
        cleanup = ExitStack()
        self._graph = graph = cleanup.enter_context(Graph(stock_device()))
        weakref.finalize(self, cleanup.close).atexit = False

        def times(matrix: Floats, vector: int, kind: Type = Type.Q8_0) -> int:
            return graph.apply("mul_mat", graph.weights(encode(matrix, kind), kind), vector)

        given = graph.input(np.zeros(INPUT, np.float32))
        gate, up, skip = (times(m, given) for m in np.split(weights["first"], [INNER, 2 * INNER]))
        inner = graph.apply("swiglu_split", gate, up)
        output = graph.apply("add", times(weights["down"], inner), skip)
        logits = times(frame.vocabulary, output, Type.Q4_0)
        probabilities = graph.apply("soft_max", graph.apply("add", logits, graph.input(frame.bias)))
        graph.evaluate(probabilities)
        self._input = view_of(given, INPUT).view(np.float32)
        self._probabilities = view_of(probabilities, len(frame.tokens)).view(np.float32)

    def state_of(self, probed: Floats) -> Floats:
        return np.asarray(np.einsum("sp,p->s", self.frame.projection, probed - self.frame.mean))

    def predict(self, state: Floats | None, context: Sequence[int], lag: int) -> Floats:
        """The probabilities of the frame's tokens, which are valid until the next call."""
        given = self._input
        given[:STATE] = 0 if state is None else state
        given[STATE : STATE + RANK] = self._basis.embedding(context[0])
        given[STATE + RANK : -LAGS] = self._basis.embedding(context[1])[:EARLIER]
        given[-LAGS:] = 0
        given[-1 if state is None else min(lag, MOST_LAG) - LAGS] = LAG_VALUE
        self._graph.recompute()
        return self._probabilities
