"""What heads borrow from the target's output layer: a way back from logits, and embeddings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from foredraft.contracts.gguf_header import parts, read_header
from foredraft.llama.medusa_file import Floats
from foredraft.training.errors import TrainingError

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
        files = [Path(part) for part in parts(str(model))]
        tensors = {
            name: (file, info) for file in files for name, info in read_header(file).tensors.items()
        }
        # A model with tied embeddings has only the second.
        found = tensors.get("output.weight") or tensors.get("token_embd.weight")
        if found is None:
            raise TrainingError(f"{model.name} has no output layer. Name a language model.")
        file, info = found
        self.width, self.size = info.shape[:2]
        try:
            self._kind = GGMLQuantizationType(info.ggml_type)
            shape = (self.size, info.size // self.size)
            self._bytes = np.memmap(file, np.uint8, "r", info.offset, shape)
            self.rows([0])
        except (ValueError, NotImplementedError) as error:
            raise TrainingError(
                f"Cannot read the output layer of {model.name}, which has ggml type "
                f"{info.ggml_type}. Train on another quantization of the model."
            ) from error

    def rows(self, tokens: Sequence[int] | NDArray[np.int32] | slice) -> Floats:
        return np.asarray(dequantize(np.array(self._bytes[tokens]), self._kind), np.float32)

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
