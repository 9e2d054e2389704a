import gguf
import numpy as np

from foredraft.llama.kernels.graph import encode


def noise(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


def quantized(kind, *shape):
    """Random weights as ggml stores them, and their values as the gguf package reads them."""
    encoded = encode(noise(*shape) + np.float32(0.3), kind)
    return encoded, gguf.dequantize(encoded, gguf.GGMLQuantizationType(kind)).astype(np.float64)


def assert_same_bits(result, expected):
    np.testing.assert_array_equal(result.view(np.uint32), expected.view(np.uint32))
