"""The small operations, against ggml's own. Widths that are not whole vectors stay with ggml."""

import numpy as np
import pytest

from foredraft.llama.kernels.graph import Graph, Type, stock_device
from tests.llama.kernels.arrays import assert_same_bits, noise

NORMAL, NEOX = 0, 2


def rope(mode, rotated, *, divisors=False, yarn=0.0):
    def build(graph, rows, tokens, width):
        positions = graph.input((tokens * 37).astype(np.int32))
        factors = graph.input(1 + np.abs(noise(width // 2))) if divisors else None
        shape = (min(rotated, width), mode, 4096)
        scaling = (130000.0, 0.5, yarn, 1.1, 32.0, 1.0)
        return graph.apply("rope_ext", rows, positions, factors, *shape, *scaling)

    return build


def store_in_cache(graph, rows, tokens, width):
    count = 3 * len(tokens)
    cache = graph.input(np.zeros((count + 5, width), np.float16))
    cells = graph.input(np.arange(count, 0, -1))
    stored = graph.apply("set_rows", cache, graph.apply("reshape_2d", rows, width, count), cells)
    return graph.apply("get_rows", stored, graph.input(np.arange(count, 0, -1, np.int32)))


OPERATIONS = {
    "add": lambda graph, rows, *_: graph.apply("add", rows, rows),
    "add a bias": lambda graph, rows, _, n: graph.apply("add", rows, graph.input(noise(3, n))),
    "scale": lambda graph, rows, _, n: graph.apply("mul", rows, graph.input(noise(n))),
    "scale by row": lambda graph, rows, *_: graph.apply("mul", rows, graph.input(noise(3, 1))),
    "scale and shift": lambda graph, rows, *_: graph.apply("scale_bias", rows, 0.3, 2.0),
    "cast": lambda graph, rows, *_: graph.apply("cast", graph.apply("cast", rows, 1), 0),
    "silu": lambda graph, rows, *_: graph.apply("silu", rows),
    "sigmoid": lambda graph, rows, *_: graph.apply("sigmoid", rows),
    "softmax": lambda graph, rows, *_: graph.apply("soft_max", graph.apply("add", rows, rows)),
    "norm": lambda graph, rows, *_: graph.apply("rms_norm", rows, 1e-5),
    "swiglu": lambda graph, rows, *_: graph.apply("swiglu_split", rows, graph.apply("neg", rows)),
    "geglu": lambda graph, rows, *_: graph.apply("geglu_split", rows, rows),
    "rope": rope(NORMAL, 128),
    "partial rope": rope(NEOX, 32),
    "rope with factors": rope(NEOX, 128, divisors=True),
    "yarn": rope(NORMAL, 128, yarn=1.0),
    "store in the cache": store_in_cache,
}


def run(device, build, tokens, width, threads=1):
    rows = (noise(50, 3, width) * np.float32([[0.01], [1], [60]]))[tokens]
    with Graph(device, threads) as graph:
        return graph.evaluate(build(graph, graph.input(rows), tokens, width)).reshape(rows.shape)


@pytest.mark.parametrize("build", OPERATIONS.values(), ids=OPERATIONS)
@pytest.mark.parametrize("width", [44, 128])
def test_operations_match_stock_and_treat_each_row_alike(device, build, width):
    tokens = np.arange(50)
    whole = run(device, build, tokens, width, threads=2)
    expected = run(stock_device(), build, tokens, width)
    size = np.abs(expected).max(axis=2, keepdims=True)
    np.testing.assert_allclose(whole / size, expected / size, atol=1e-5)
    assert_same_bits(run(device, build, tokens[7:8], width), whole[7:8])


def test_a_long_chain_of_own_and_stock_nodes_keeps_its_order(device):
    with Graph(device, threads=2) as graph:
        total = one = graph.input(np.ones((70, 128), np.float32))
        for step in range(1, 300):
            total = graph.apply("add", total, one)
            if step in (3, 4, 200):
                total = graph.apply("cast", graph.apply("cast", total, Type.F16), Type.F32)
        assert (graph.evaluate(total) == 300).all()
