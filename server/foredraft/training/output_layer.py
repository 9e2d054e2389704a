"""What heads borrow from the target's output layer: a way back from logits, and embeddings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.errors import ModelLoadError, TrainingError
from foredraft.llama.heads.medusa import Floats
from foredraft.llama.heads.output_rows import OutputRows

# With more equations than unknowns, the rounding of the logits averages out.
_PROBES_PER_UNKNOWN, _LEAST_PROBES = 1.5, 1024
# Directions that the probes hardly see are damped, relative to the median one.
_RIDGE = 1e-2
_CHUNK_ROWS = 8192


def whitening(rows: Floats, rank: int) -> tuple[Floats, Floats]:
    """The mean, and a projection onto the `rank` main directions that evens out their spread."""
    mean = rows.mean(axis=0)
    variances, directions = np.linalg.eigh((rows - mean).T @ (rows - mean) / len(rows))
    variances, directions = variances[-rank:], directions[:, -rank:]
    return mean, directions / np.sqrt(variances + 0.1 * variances.mean() + 1e-12)


class OutputLayer:
    """The matrix stays in its file, and rows are decoded as they are needed."""

    def __init__(self, model: Path) -> None:
        try:
            self.stored = OutputRows(model)
            self.stored.rows([0])
        except ModelLoadError as error:
            raise TrainingError(str(error)) from error
        self.width, self.size = self.stored.width, self.stored.size

    def rows(self, tokens: Sequence[int] | NDArray[np.int32] | slice) -> Floats:
        return self.stored.rows(np.arange(self.size)[tokens].tolist())

    def inverse(self) -> tuple[NDArray[np.int32], Floats]:
        """Some tokens, and the matrix that turns their logits back into the last hidden state."""
        count = min(self.size, max(_LEAST_PROBES, int(_PROBES_PER_UNKNOWN * self.width)))
        # Low ids are the common tokens. The rows of rare ones are much alike.
        probes = np.linspace(0, max(count, self.size // 4) - 1, count).round().astype(np.int32)
        rows = self.rows(probes).astype(np.float64)
        gram = rows.T @ rows
        gram += _RIDGE * np.median(np.linalg.eigvalsh(gram)) * np.eye(self.width)
        return probes, np.linalg.solve(gram, rows.T).astype(np.float32)

    def embeddings(self, common: NDArray[np.int32], rank: int) -> Floats:
        """Every token's row, along the directions in which the `common` tokens differ most."""
        mean, projection = whitening(self.rows(common), rank)
        chunks = (slice(start, start + _CHUNK_ROWS) for start in range(0, self.size, _CHUNK_ROWS))
        return np.concatenate([(self.rows(chunk) - mean) @ projection for chunk in chunks])
