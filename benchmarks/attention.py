"""The speed of attention on one core, beside the stock kernels or another build of Foredraft's.

    python benchmarks/attention.py [--cells 30000] [--shape 32 4 128] [--against OTHER_BUILD.so]

Each pass first writes its rows' cells to the cache, as a model's does. Passes of few rows read more
than the processor's caches hold. One row is given in GB/s, and more in billions of multiply-adds a
second. Each figure is the best of interleaved rounds, in CPU time.
"""

import argparse
from functools import partial

import numpy as np
from operations import UNCACHED_BYTES, cell, noise, set_up

from foredraft.llama.kernels.graph import Type, encode

PREFILL_ROWS, MOST_LAYERS = 32, 48
# Query heads, KV heads, and their size. The third is Qwen3-Coder-30B's, and the fourth Qwen3.5's.
SHAPES = ((32, 32, 64), (16, 8, 64), (32, 4, 128), (16, 2, 256), (16, 1, 576))


def attention(queries, cache, kind, layers, graph):
    (rows, _, size), (cells, kv_heads, _) = queries.shape, cache.shape
    written = np.arange(cells - rows, cells, dtype=np.int64)
    mask = graph.input(np.where(np.arange(cells) > written[:, None], -np.inf, 0).astype(np.float16))
    new_cells = graph.input(noise(rows, kv_heads * size)[:, ::-1]), graph.input(written)
    for _ in range(layers):
        inputs = [graph.input(queries)]
        for role in "kv":
            stored = graph.cache(cache.reshape(cells, -1), kind, role)
            graph.include(graph.apply("set_rows", stored, *new_cells))
            inputs.append(graph.apply("reshape_3d", stored, size, kv_heads, cells))
        by_head = [graph.apply("permute", each, 0, 2, 1, 3) for each in inputs]
        node = graph.apply("flash_attn_ext", *by_head, mask, size**-0.5, 0.0, 0.0)
        graph.include(node)
    return node


def measure(timed, shape, cells, kind):
    heads, kv_heads, size = shape
    # Reversed, so that no key is a query.
    cache = encode(noise(cells, kv_heads, size)[..., ::-1], kind)
    uncached = min(MOST_LAYERS, -(-UNCACHED_BYTES // cache.nbytes))
    for rows, layers in ((1, uncached), (4, uncached), (PREFILL_ROWS, 1)):
        seconds = timed(partial(attention, noise(rows, heads, size), cache, kind, layers))
        amount = 2 * layers * (cache.nbytes if rows == 1 else rows * heads * size * cells)
        yield cell(amount, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=30000)
    parser.add_argument("--shape", type=int, nargs=3, action="append")
    options = set_up(parser)
    print("| Heads, KV heads, head size | Cache | 1 row, GB/s | 4 rows, G/s | Prefill, G/s |")
    print("|---|---|---|---|---|")
    for shape in options.shape or SHAPES:
        for kind in (Type.F16, Type.Q8_0):
            figures = " | ".join(measure(options.timed, shape, options.cells, kind))
            print(f"| {', '.join(map(str, shape))} | {kind.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
