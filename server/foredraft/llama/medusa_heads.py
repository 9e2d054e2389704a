"""Medusa heads as one small ggml graph, so that their products are quantized ones."""

import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from foredraft.contracts.runner import Logits
from foredraft.llama.kernels.graph import Graph, stock_device, view_of
from foredraft.llama.medusa_file import Floats, read_heads
from foredraft.llama.output_rows import read_probes
from foredraft.llama.vocabulary import LlamaVocabulary


class MedusaHeads:
    """They run on one CPU thread: a pass is too short to be worth waking others, or a GPU."""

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
        chances = graph.apply("soft_max", plus("vocabulary_bias", times("vocabulary", outputs)))
        graph.evaluate(chances)

        self._probed = view_of(probed, len(self._probes)).view(np.float32)
        self._token = view_of(token, 1)
        self._chances = view_of(chances, self.count * len(self.tokens)).view(np.float32)

    def features(self, row: Logits) -> Floats:
        """All that the heads need of a row, which they may be asked about later."""
        return read_probes(row, self._probes)

    def predict(self, features: Floats, token: int) -> Floats:
        """[heads, tokens]: the chances of what follows `token`, sampled from the features' row."""
        self._probed[:] = features
        self._token[0] = token
        self._graph.recompute()
        return self._chances.reshape(self.count, -1).copy()
