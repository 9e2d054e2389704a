"""Tries the kernels against the stock ones on this machine, before any model depends on them."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
from numpy.typing import NDArray

from foredraft.llama.kernels.graph import (
    FLOAT_TYPES,
    PACKED_TYPES,
    Graph,
    Type,
    encode,
    random_weights,
    stock_device,
)

# The two round activations differently, which moves results by under 1% of their size.
_TOLERANCE = 0.03
_TIMED_ROWS = (1, 8)
_TIMED_ROUNDS = 15

# Adds operations to a graph, and returns their result.
Check = Callable[[Graph], int]


def find_fault(device: int) -> str | None:
    """The first operation on which `device` disagrees with the stock kernels, if any."""
    return next((name for name, build in checks() if not agrees(device, build)), None)


def agrees(device: int, build: Check) -> bool:
    with Graph(device) as ours, Graph(stock_device()) as stock:
        return is_close(ours.evaluate(build(ours)), stock.evaluate(build(stock)))


def is_close(result: NDArray[np.float32], expected: NDArray[np.float32]) -> bool:
    return bool(np.linalg.norm(result - expected) <= _TOLERANCE * np.linalg.norm(expected))


def measure_speedup(device: int) -> float:
    """Stock's time over `device`'s, for a decoding step's matmul plus a verifying step's.

    Noise only ever adds time, so each takes its best of several interleaved rounds, on one thread.
    """
    matrix = np.tile(encode(_noise(32, 2048), Type.Q4_0), (32, 1))
    with ExitStack() as stack:
        graphs = []
        for candidate in (stock_device(), device):
            for rows in _TIMED_ROWS:
                graph = stack.enter_context(Graph(candidate))
                weights = graph.weights(matrix, Type.Q4_0)
                graph.evaluate(graph.apply("mul_mat", weights, graph.input(_noise(rows, 2048))))
                graphs.append(graph)
        times = [[_time(graph.recompute) for graph in graphs] for _ in range(_TIMED_ROUNDS)]
    stock, ours = np.min(times, axis=0).reshape(2, -1).sum(axis=1)
    return float(stock / ours)


def _time(action: Callable[[], None]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _noise(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def checks() -> Iterator[tuple[str, Check]]:
    for kind in (*PACKED_TYPES, *FLOAT_TYPES):
        yield f"{kind.name} matmuls", partial(_matmul, random_weights(kind, 41, 256), kind)
    yield "attention", _attention
    yield "the delta net", _delta_net
    yield "element-wise operations", _elementwise


def _matmul(matrix: NDArray[np.uint8], kind: Type, graph: Graph) -> int:
    return graph.apply("mul_mat", graph.weights(matrix, kind), graph.input(_noise(11, 256)))


def _delta_net(graph: Graph) -> int:
    queries, keys, values = map(graph.input, _noise(3, 1, 5, 2, 32) / np.float32(6))
    gates = np.abs(_noise(1, 5, 2, 1))
    rest = map(graph.input, (-gates, gates, _noise(1, 2, 32, 32)))
    return graph.apply("gated_delta_net", queries, keys, values, *rest, 1)


def _attention(graph: Graph) -> int:
    queries = graph.input(_noise(4, 3, 64))
    keys, values = (graph.input(half) for half in _noise(2, 2, 40, 64).astype(np.float16))
    mask = graph.input(np.where(_noise(3, 40) > 0, 0, -np.inf).astype(np.float16))
    return graph.apply("flash_attn_ext", queries, keys, values, mask, 0.125, 0.0, 0.0)


def _elementwise(graph: Graph) -> int:
    rows = graph.input(_noise(3, 2, 64))
    normed = graph.apply("mul", graph.apply("rms_norm", rows, 1e-5), graph.input(_noise(64)))
    rotated = graph.apply("rope", normed, graph.input(np.array([1, 7, 90], np.int32)), 64, 0)
    return graph.apply("add", graph.apply("swiglu_split", rotated, rows), normed)
