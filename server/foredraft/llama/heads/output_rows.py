"""The rows of a model's output layer, read from its file as they are needed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.errors import ModelFileChangedError, ModelLoadError
from foredraft.contracts.gguf_header import parts, read_header
from foredraft.llama.kernels.graph import decode
from foredraft.llama.watched_file import WatchedFile

# Some models give unused tokens a logit of minus infinity.
_LARGEST_LOGIT = 1000.0


def read_probes(row: NDArray[np.float32], probes: NDArray[np.integer]) -> NDArray[np.float32]:
    """The few logits that stand for the hidden state, in which they are linear."""
    return np.fmin(np.fmax(row.take(probes), -_LARGEST_LOGIT), _LARGEST_LOGIT, dtype=np.float32)


class OutputRows:
    """It keeps the file open, so a model that is renamed over it changes nothing."""

    def __init__(self, model: Path) -> None:
        files = [Path(part) for part in parts(str(model))]
        tensors = {
            name: (file, info) for file in files for name, info in read_header(file).tensors.items()
        }
        # A model with tied embeddings has only the second.
        found = tensors.get("output.weight") or tensors.get("token_embd.weight")
        if found is None:
            raise ModelLoadError(f"{model.name} has no output layer. Name a language model.")
        path, self._info = found
        self.width, self.size = self._info.shape[:2]
        self._name = model.name
        self._source = WatchedFile(path)

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        encoded = np.zeros((len(tokens), self._info.size // self.size), np.uint8)
        try:
            for token, row in zip(tokens, encoded, strict=True):
                self._source.file.seek(self._info.offset + int(token) * len(row))
                self._source.file.readinto(row.data)
            self._source.check()
            return decode(encoded, self._info.ggml_type)
        except ModelFileChangedError as error:
            raise ModelLoadError(f"{self._source.path} was written over.") from error
        except (OSError, ValueError) as error:
            raise ModelLoadError(
                f"Cannot read the output layer of {self._name}, which has ggml type "
                f"{self._info.ggml_type}: {error}."
            ) from error
