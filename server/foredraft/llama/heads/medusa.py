"""Medusa heads and their GGUF. llama.cpp has no such architecture, so the layout is ours.

    state  = inverse @ logits[probes] + state_bias      the last hidden state, whitened
    input  = state, then embeddings[the token just sampled]
    inner  = silu(gate @ input) * (up @ input)
    logits = vocabulary @ (down @ inner)[head] + vocabulary_bias      over `tokens`

Head 0 drafts the token after the one just sampled, head 1 the token after that, and so on.
"""

import hashlib
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import TensorInfo, read_header
from foredraft.contracts.runner import Logits
from foredraft.llama.heads.output_rows import read_probes
from foredraft.llama.kernels.graph import Graph, encode, stock_device, view_of
from foredraft.llama.vocabulary import LlamaVocabulary

Floats = NDArray[np.float32]

ARCHITECTURE = "medusa"
BLOCK = 32
_TARGET_KEY = "medusa.target.{}"
_INTEGERS, _FLOATS = GGMLQuantizationType.I32, GGMLQuantizationType.F32
_HALVES, _BYTES = GGMLQuantizationType.F16, GGMLQuantizationType.Q8_0
_PLAIN: dict[int, type[np.generic]] = {
    _INTEGERS: np.int32,
    _FLOATS: np.float32,
    _HALVES: np.float16,
}
# Each tensor's type, and its sizes by name.
_LAYOUT = {
    "probes": (_INTEGERS, ("probes",)),
    # Solving for the state magnifies errors, so this one matrix is not quantized.
    "inverse": (_HALVES, ("state", "probes")),
    "state_bias": (_FLOATS, ("state",)),
    "embeddings": (_BYTES, ("target vocabulary", "rank")),
    "gate": (_BYTES, ("inner", "input")),
    "up": (_BYTES, ("inner", "input")),
    "down": (_BYTES, ("outputs", "inner")),
    "tokens": (_INTEGERS, ("tokens",)),
    "vocabulary": (_BYTES, ("tokens", "rank")),
    "vocabulary_bias": (_FLOATS, ("tokens",)),
}


@dataclass(frozen=True)
class Target:
    """What a model must share with the one that the heads were trained on."""

    architecture: str
    width: str
    layers: str
    vocabulary: str

    @classmethod
    def of(cls, vocabulary: LlamaVocabulary) -> "Target":
        architecture = vocabulary.architecture
        digest = hashlib.sha256(b"\0".join(vocabulary.pieces)).hexdigest()[:8]
        return cls(
            architecture,
            vocabulary.metadata(f"{architecture}.embedding_length") or "",
            vocabulary.metadata(f"{architecture}.block_count") or "",
            f"{vocabulary.size} tokens, digest {digest}",
        )


@dataclass(frozen=True)
class HeadTensor:
    """`shape` is in ggml's order. `data` is in numpy's, with a quantized row as its bytes."""

    shape: tuple[int, ...]
    tensor_type: int
    data: NDArray[Any]


def write_heads(path: Path, target: Target, tensors: dict[str, NDArray[Any]]) -> None:
    """Matrices come as [outputs, inputs], in floats."""
    writer = GGUFWriter(path, ARCHITECTURE)
    for field in fields(target):
        writer.add_string(_TARGET_KEY.format(field.name), getattr(target, field.name))
    for name, (kind, _) in _LAYOUT.items():
        if kind == _BYTES:
            writer.add_tensor(name, encode(tensors[name].astype(np.float32), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensors[name], _PLAIN[kind]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_heads(path: Path, vocabulary: LlamaVocabulary) -> dict[str, HeadTensor]:
    """Checks all that ggml would abort on."""
    try:
        header = read_header(path)
    except ModelLoadError as error:
        raise _damaged(path, "it is missing, cut short or garbled") from error
    target = Target.of(vocabulary)
    for field in fields(target):
        stored = header.metadata.get(_TARGET_KEY.format(field.name))
        if stored is None:
            raise _damaged(path, f"it does not name its target's {field.name}")
        if stored != (found := getattr(target, field.name)):
            raise ModelLoadError(
                f"The heads in {path.name} were trained for another model: they expect "
                f"{field.name} {stored}, and this one has {found}. "
                "Run `foredraft train-heads` for this model."
            )
    if fault := _find_fault(header.tensors, vocabulary.size):
        raise _damaged(path, fault)
    tensors = {name: _read_tensor(path, header.tensors[name]) for name in _LAYOUT}
    for name, tensor in tensors.items():
        ids = tensor.data
        if tensor.tensor_type == _INTEGERS and not 0 <= ids.min() <= ids.max() < vocabulary.size:
            raise _damaged(path, f"the tensor {name} holds a token id outside the vocabulary")
    return tensors


def _read_tensor(path: Path, info: TensorInfo) -> HeadTensor:
    data = np.fromfile(path, np.uint8, info.size, offset=info.offset)
    values = data.view(_PLAIN.get(info.ggml_type, np.uint8))
    return HeadTensor(info.shape, info.ggml_type, values.reshape(*info.shape[:0:-1], -1))


def _find_fault(tensors: dict[str, TensorInfo], vocabulary_size: int) -> str | None:
    sizes = {"target vocabulary": vocabulary_size}
    for name, (kind, axes) in _LAYOUT.items():
        if name not in tensors:
            return f"it lacks the tensor {name}"
        shape = list(tensors[name].shape[::-1])
        expected = [sizes.setdefault(axis, size) for axis, size in zip(axes, shape, strict=False)]
        fits = tensors[name].ggml_type == kind and len(shape) == len(axes) and shape == expected
        if not fits or (kind == _BYTES and shape[-1] % BLOCK):
            return f"the tensor {name} has the wrong type or shape"
        if 0 in shape:
            return f"the tensor {name} is empty"
    if sizes["input"] != sizes["state"] + sizes["rank"] or sizes["outputs"] % sizes["rank"]:
        return "its matrices do not fit together"
    return None


def _damaged(path: Path, fault: str) -> ModelLoadError:
    return ModelLoadError(
        f"Cannot use the heads in {path.name}: {fault}. Make them with `foredraft train-heads`."
    )


class MedusaHeads:
    """One small ggml graph, so that the products are quantized ones. It runs on one CPU thread:
    a pass is too short to be worth waking others, or a GPU."""

    def __init__(self, path: Path, vocabulary: LlamaVocabulary) -> None:
        tensors = read_heads(path, vocabulary)
        self.tokens: list[int] = tensors["tokens"].data.tolist()
        self._probes = np.array(tensors["probes"].data, np.int32)
        rank = int(tensors["vocabulary"].shape[0])
        self.count = int(tensors["down"].shape[1]) // rank

        # Our own kernels would count this graph against the target's batch invariance.
        cleanup = ExitStack()
        self._graph = graph = cleanup.enter_context(Graph(stock_device()))
        weakref.finalize(self, cleanup.close).atexit = False

        def matrix(name: str, *, repack: bool = True) -> int:
            encoded = tensors[name].data.view(np.uint8)
            return graph.weights(encoded, int(tensors[name].tensor_type), repack=repack)

        def times(name: str, vector: int) -> int:
            return graph.apply("mul_mat", matrix(name), vector)

        def plus(name: str, vector: int) -> int:
            return graph.apply("add", vector, graph.input(tensors[name].data))

        probed = graph.input(np.zeros(len(self._probes), np.float32))
        token = graph.input(np.zeros(1, np.int32))
        state = plus("state_bias", times("inverse", probed))
        embedding = graph.apply("get_rows", matrix("embeddings", repack=False), token)
        both = graph.apply("concat", state, embedding, 0)
        inner = graph.apply("swiglu_split", times("gate", both), times("up", both))
        outputs = graph.apply("reshape_2d", times("down", inner), rank, self.count)
        probabilities = graph.apply(
            "soft_max", plus("vocabulary_bias", times("vocabulary", outputs))
        )
        graph.evaluate(probabilities)

        self._probed = view_of(probed, len(self._probes)).view(np.float32)
        self._token = view_of(token, 1)
        self._probabilities = view_of(probabilities, self.count * len(self.tokens)).view(np.float32)

    def features(self, row: Logits) -> Floats:
        """All that the heads need of a row, which they may be asked about later."""
        return read_probes(row, self._probes)

    def predict(self, features: Floats, token: int) -> Floats:
        """[heads, tokens]: probabilities of what follows `token`, drawn from the features' row."""
        self._probed[:] = features
        self._token[0] = token
        self._graph.recompute()
        return self._probabilities.reshape(self.count, -1).copy()
