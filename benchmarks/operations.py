"""The speed of single matmuls and attentions on one core, with the stock kernels and Foredraft's.

    python benchmarks/operations.py

Passes of few rows read more than the caches hold, and are given in GB/s. Those of many are given in
billions of multiply-adds a second. Each figure is the best of interleaved rounds, in CPU time.
"""

import argparse
import time
from contextlib import ExitStack
from functools import partial

import numpy as np

from foredraft.llama.kernels import build
from foredraft.llama.kernels.graph import (
    FLOAT_TYPES,
    PACKED_TYPES,
    Graph,
    Type,
    encode,
    stock_device,
)
from foredraft.llama.kernels.native import Library
from foredraft.llama.library import initialize

WIDTH, UNCACHED_BYTES, PREFILL_ROWS, CELLS = 2048, 64 << 20, 96, 4000
# Query heads, heads of the cache, and their size.
ATTENTIONS = ((32, 32, 64), (16, 8, 64), (16, 2, 256), (16, 1, 576))


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def best_seconds(devices, make, rounds):
    with ExitStack() as stack:
        graphs = [stack.enter_context(Graph(device)) for device in devices]
        for graph in graphs:
            graph.evaluate(make(graph))
        seconds = np.empty((rounds, len(graphs)))
        for turn, index in np.ndindex(seconds.shape):
            began = time.thread_time()
            graphs[index].recompute()
            seconds[turn, index] = time.thread_time() - began
    return seconds.min(axis=0)


def matmul(matrix, kind, rows, graph):
    return graph.apply("mul_mat", graph.weights(matrix, kind), graph.input(noise(rows, WIDTH)))


def attention(queries, cache, kind, layers, graph):
    mask = graph.input(np.zeros((len(queries), CELLS), np.float16))
    for _ in range(layers):
        stored = [graph.weights(cache, kind, repack=False) for _ in "kv"]
        inputs = [
            graph.apply("permute", each, 0, 2, 1, 3) for each in (graph.input(queries), *stored)
        ]
        node = graph.apply("flash_attn_ext", *inputs, mask, queries.shape[-1] ** -0.5, 0.0, 0.0)
        graph.include(node)
    return node


def cell(amount, seconds):
    stock, ours = amount / seconds / 1e9
    return f"{ours:.3g} ({stock:.3g})"


def report_matmuls(timed):
    print("| Weights | 1 row, GB/s | 4 rows, GB/s | Prefill, G/s |\n|---|---|---|---|")
    for kind in (*PACKED_TYPES, *FLOAT_TYPES):
        panel = encode(noise(32, WIDTH), kind)
        large, small = np.tile(panel, (UNCACHED_BYTES // panel.nbytes, 1)), np.tile(panel, (32, 1))
        cells = [cell(large.nbytes, timed(partial(matmul, large, kind, rows))) for rows in (1, 4)]
        seconds = timed(partial(matmul, small, kind, PREFILL_ROWS))
        cells.append(cell(len(small) * WIDTH * PREFILL_ROWS, seconds))
        print(f"| {kind.name} |", " | ".join(cells), "|", flush=True)


def report_attentions(timed):
    print("\n| Heads, of the cache, size | Cache | 1 row, GB/s | Prefill, G/s |\n|---|---|---|---|")
    for heads, kv_heads, size in ATTENTIONS:
        for kind in (Type.F16, Type.Q8_0):
            cache = np.tile(encode(noise(CELLS // 8, kv_heads, size), kind), (8, 1, 1))
            layers = -(-UNCACHED_BYTES // (2 * cache.nbytes))
            one = timed(partial(attention, noise(1, heads, size), cache, kind, layers))
            many = timed(partial(attention, noise(64, heads, size), cache, kind, 1))
            cells = cell(2 * cache.nbytes * layers, one), cell(128 * heads * size * CELLS, many)
            print(
                f"| {heads}, {kv_heads}, {size} | {kind.name} |", " | ".join(cells), "|", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    initialize()
    library = Library(build.LIBRARY)
    devices = (stock_device(), library.configure(library.variants()[0], invariant=False))
    print(f"{library.variants()[0]}, with stock in brackets\n")
    report_matmuls(partial(best_seconds, devices, rounds=rounds))
    report_attentions(partial(best_seconds, devices, rounds=rounds))


if __name__ == "__main__":
    main()
