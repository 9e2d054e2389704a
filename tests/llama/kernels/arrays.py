from functools import cache

import gguf
import numpy as np

from foredraft.llama.kernels.graph import random_weights

# The test files that run graphs alone, and so can run on other builds of the kernels.
GRAPH_TESTS = ("matmul", "attention", "cell_sizes", "rowwise", "recurrent", "fusion")


def noise(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


@cache
def _blocks(kind):
    """Some encoders are slow, so matrices are drawn from a few hundred blocks."""
    return random_weights(kind, 300, gguf.GGML_QUANT_SIZES[kind][0], mean=0.3)


def quantized(kind, *shape, seed=0):
    """Random weights as ggml stores them, and their values as the gguf package reads them."""
    kind = gguf.GGMLQuantizationType(kind)
    blocks = (*shape[:-1], shape[-1] // gguf.GGML_QUANT_SIZES[kind][0])
    chosen = np.random.default_rng((seed, *shape)).integers(300, size=blocks)
    encoded = _blocks(kind)[chosen].reshape(*shape[:-1], -1)
    return encoded, gguf.dequantize(encoded, kind).astype(np.float64)


def assert_same_bits(result, expected):
    np.testing.assert_array_equal(result.view(np.uint32), expected.view(np.uint32))
