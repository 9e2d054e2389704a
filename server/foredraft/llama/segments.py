"""BERT's segment embeddings for a pair of texts. llama.cpp gives every token the first one."""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.gguf_header import parts, read_header
from foredraft.contracts.pooling import Vectors
from foredraft.llama.model import LlamaModel


class _Matrix:
    """A tensor's rows as they are stored, to be dequantized as they are needed."""

    def __init__(self, path: Path, name: str) -> None:
        self.rows: NDArray[np.uint8] = np.empty((0, 0), np.uint8)
        for part in parts(str(path)):
            if tensor := read_header(Path(part)).tensors.get(name):
                stored = np.fromfile(part, np.uint8, tensor.size, offset=tensor.offset)
                self.rows = stored.reshape(*(tensor.shape[1:] or (1,)), -1)
                self._type = gguf.GGMLQuantizationType(tensor.ggml_type)

    def __getitem__(self, indices: NDArray[np.int32]) -> Vectors:
        return np.asarray(gguf.dequantize(self.rows[indices], self._type), np.float32)


class SegmentEmbedder:
    """Looks tokens up itself, so that those after the first separator get the second segment."""

    def __init__(self, words: _Matrix, segments: _Matrix, separator: int) -> None:
        self._words = words
        self._separator = separator
        first, second = segments[np.arange(2, dtype=np.int32)]
        # llama.cpp's graph still adds the first.
        self._shift = second - first

    @classmethod
    def of(cls, model: LlamaModel) -> "SegmentEmbedder | None":
        """None for a model that was trained with one segment, or that has a template for pairs."""
        vocabulary, segments = model.vocabulary, _Matrix(model.path, "token_types.weight")
        if len(segments.rows) < 2 or len(vocabulary.separator) != 1:
            return None
        if vocabulary.metadata("tokenizer.chat_template.rerank") is not None:
            return None
        return cls(_Matrix(model.path, "token_embd.weight"), segments, vocabulary.separator[0])

    def embed(self, tokens: NDArray[np.int32]) -> Vectors:
        rows = self._words[tokens]
        separators = np.flatnonzero(tokens == self._separator)
        if len(separators):
            rows[separators[0] + 1 :] += self._shift
        return rows
