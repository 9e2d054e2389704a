"""What a head borrows from the target's output layer, which spares it most of the learning."""

import math
from collections.abc import Generator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from foredraft.llama.heads.output_rows import OutputRows
from foredraft.speculation.drafters.learned.examples import PROBES
from foredraft.speculation.drafters.learned.optimizer import Floats

# The widths of a token's embedding and of a state.
RANK = STATE = 256
_SAMPLED_TOKENS, _CHUNK = 2048, 128
_POWER_ITERATIONS = 3


@cache
def probe_tokens(vocabulary_size: int) -> NDArray[np.intp]:
    return _spread_over_common_tokens(vocabulary_size, PROBES)


def _spread_over_common_tokens(vocabulary_size: int, count: int) -> NDArray[np.intp]:
    """Low ids are the common tokens. The rows of rare ones are much alike."""
    end = min(vocabulary_size, max(count, min(vocabulary_size // 4, 16_384)))
    return np.linspace(0, end - 1, count).round().astype(np.intp)


class Basis:
    """`arrays` holds the output rows' `mean`, their whitened main `directions`, and the
    `projection` from probed logits to a state."""

    def __init__(self, layer: OutputRows, arrays: dict[str, Floats]) -> None:
        shapes = {
            "mean": (layer.width,),
            "directions": (RANK, layer.width),
            "projection": (STATE, PROBES),
        }
        self.arrays = {name: arrays[name].reshape(shape) for name, shape in shapes.items()}
        self._layer = layer
        # Only the pages of tokens that come up are ever touched.
        self._embeddings = np.zeros((layer.size, RANK), np.float32)
        self._known = np.zeros(layer.size, np.bool_)

    @classmethod
    def find(cls, layer: OutputRows) -> Generator[None, None, "Basis"]:
        """In short pieces of work."""
        rows = yield from _read(layer, _spread_over_common_tokens(layer.size, _SAMPLED_TOKENS))
        mean = rows.mean(axis=0)
        directions, variances = yield from _main_directions(rows - mean, RANK)
        directions /= np.sqrt(variances + 0.1 * variances.mean() + 1e-12)[:, None]
        probes = yield from _read(layer, probe_tokens(layer.size))
        projection, _ = yield from _main_directions(probes.T, STATE)
        return cls(layer, {"mean": mean, "directions": directions, "projection": projection})

    def embedding(self, token: int) -> Floats:
        """Without BLAS, whose threads would get in the way of the next pass."""
        if not self._known[token]:
            row = self._layer.rows([token])[0] - self.arrays["mean"]
            np.einsum("rw,w->r", self.arrays["directions"], row, out=self._embeddings[token])
            self._known[token] = True
        return np.asarray(self._embeddings[token])

    def remember(self, tokens: NDArray[np.int32], embeddings: Floats) -> None:
        """Spares working these out again, one by one, in the middle of a request."""
        self._embeddings[tokens], self._known[tokens] = embeddings, True

    def cosine_similarity(self, token: int, other: int) -> float:
        """The cosine of their embeddings."""
        one, two = self.embedding(token), self.embedding(other)
        return float(one.dot(two)) / (math.sqrt(one.dot(one) * two.dot(two)) + 1e-12)

    def embeddings(self, tokens: NDArray[np.int32]) -> Generator[None, None, Floats]:
        missing = np.unique(tokens[~self._known[tokens]])
        for start in range(0, len(missing), _CHUNK):
            chunk = missing[start : start + _CHUNK]
            rows = self._layer.rows(chunk.tolist()) - self.arrays["mean"]
            self._embeddings[chunk], self._known[chunk] = rows @ self.arrays["directions"].T, True
            yield
        return self._embeddings[tokens]


def _read(
    layer: OutputRows, tokens: Sequence[int] | NDArray[np.intp]
) -> Generator[None, None, Floats]:
    chunks = []
    for start in range(0, len(tokens), _CHUNK):
        chunks.append(layer.rows(list(tokens[start : start + _CHUNK])))
        yield
    return np.concatenate(chunks)


def _main_directions(rows: Floats, count: int) -> Generator[None, None, tuple[Floats, Floats]]:
    """Unit vectors, the main one first, and the mean square along each. Zeros fill up the count.

    It iterates on a random subspace, since one full decomposition would take many seconds.
    """
    width = rows.shape[1]
    space = np.random.default_rng(0).standard_normal((width, min(width, count)), np.float32)
    for _ in range(_POWER_ITERATIONS):
        image = rows @ space
        yield
        space = rows.T @ image
        yield
        space = np.linalg.qr(space).Q.astype(np.float32)
        yield
    image = rows @ space
    yield
    variances, turn = np.linalg.eigh(image.T @ image / len(rows))
    directions, missing = (space @ turn[:, ::-1]).T, count - len(variances)
    variances = np.pad(np.maximum(variances[::-1], 0), (0, missing))
    return np.pad(directions, ((0, missing), (0, 0))), variances
