"""The speed of attention on one core, beside the stock kernels or another build of Foredraft's.

    python benchmarks/attention.py [--cells 30000] [--shape 32 4 128] [--against OTHER_BUILD.so]

Passes of few rows read more than the caches hold. One row is given in GB/s, and more in billions of
multiply-adds a second. Each figure is the best of interleaved rounds, in CPU time.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from operations import UNCACHED_BYTES, best_seconds, noise

from foredraft.llama.kernels import build
from foredraft.llama.kernels.graph import Type, encode, stock_device
from foredraft.llama.kernels.native import VARIANTS, Library
from foredraft.llama.library import initialize

PREFILL_ROWS = 32
# Query heads, KV heads, and their size. The third is Qwen3-Coder-30B's, and the fourth Qwen3.5's.
SHAPES = ((32, 32, 64), (16, 8, 64), (32, 4, 128), (16, 2, 256), (16, 1, 576))


def attention(queries, cache, kind, layers, graph):
    rows, cells = len(queries), len(cache)
    is_later = np.arange(cells) > np.arange(cells - rows, cells)[:, None]
    mask = graph.input(np.where(is_later, -np.inf, 0).astype(np.float16))
    for _ in range(layers):
        stored = [graph.weights(cache, kind, repack=False) for _ in "kv"]
        inputs = [
            graph.apply("permute", each, 0, 2, 1, 3) for each in (graph.input(queries), *stored)
        ]
        node = graph.apply("flash_attn_ext", *inputs, mask, queries.shape[-1] ** -0.5, 0.0, 0.0)
        graph.include(node)
    return node


def measure(timed, shape, cells, kind):
    heads, kv_heads, size = shape
    # Reversed, so that no key is a query.
    cache = encode(noise(cells, kv_heads, size)[..., ::-1], kind)
    uncached = -(-2 * UNCACHED_BYTES // (2 * cache.nbytes))
    for rows, layers in ((1, uncached), (4, uncached), (PREFILL_ROWS, 1)):
        seconds = timed(partial(attention, noise(rows, heads, size), cache, kind, layers))
        amount = 2 * layers * (cache.nbytes if rows == 1 else rows * heads * size * cells)
        other, ours = amount / seconds / 1e9
        yield f"{ours:.3g} ({other:.3g})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cells", type=int, default=30000)
    parser.add_argument("--shape", type=int, nargs=3, action="append")
    parser.add_argument("--variant", choices=VARIANTS)
    parser.add_argument("--against", type=Path, help="another build, in place of the stock kernels")
    options = parser.parse_args()
    initialize()
    library = Library(build.LIBRARY)
    variant = options.variant or library.variants()[0]
    other = stock_device()
    if options.against:
        other = Library(options.against).configure(variant, invariant=False)
    devices = (other, library.configure(variant, invariant=False))
    timed = partial(best_seconds, devices, rounds=options.rounds)
    print(f"{variant}, with {options.against or 'stock'} in brackets\n")
    print("| Heads, KV heads, head size | Cache | 1 row, GB/s | 4 rows, G/s | Prefill, G/s |")
    print("|---|---|---|---|---|")
    for shape in options.shape or SHAPES:
        for kind in (Type.F16, Type.Q8_0):
            figures = " | ".join(measure(timed, shape, options.cells, kind))
            print(f"| {', '.join(map(str, shape))} | {kind.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
