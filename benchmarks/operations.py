"""The speed of single matmuls on one core, with the stock kernels and Foredraft's.

    python benchmarks/operations.py [--types Q4_K IQ3_S] [--peer IK_LLAMA_CPP/libggml.so]

Passes of few rows read more than the caches hold, and are given in GB/s. Those of many are given in
billions of multiply-adds a second. Each figure is the best of interleaved rounds, in CPU time.
"""

import argparse
import ctypes
import os
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from foredraft.llama.kernels import build
from foredraft.llama.kernels.graph import (
    FLOAT_TYPES,
    PACKED_TYPES,
    Graph,
    Type,
    random_weights,
    stock_device,
)
from foredraft.llama.kernels.native import VARIANTS, Library
from foredraft.llama.library import initialize
from foredraft.llama.pinned.structs import ggml_init_params

WIDTH, UNCACHED_BYTES, PREFILL_ROWS = 2048, 64 << 20, 96


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def best_seconds(devices, make, rounds, others=()):
    with ExitStack() as stack:
        graphs = [stack.enter_context(Graph(device)) for device in devices]
        for graph in graphs:
            graph.evaluate(make(graph))
        runs = [*(graph.recompute for graph in graphs), *others]
        seconds = np.empty((rounds, len(runs)))
        for turn, index in np.ndindex(seconds.shape):
            began = time.thread_time()
            runs[index]()
            seconds[turn, index] = time.thread_time() - began
    return seconds.min(axis=0)


class Peer:
    """ik_llama.cpp's ggml, whose functions have the names of the one that is already loaded."""

    def __init__(self, path):
        self._library = ctypes.CDLL(path, os.RTLD_DEEPBIND)

    def _call(self, name, *arguments):
        function = getattr(self._library, name)
        function.restype = ctypes.c_void_p
        wide = (ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments)
        return ctypes.c_void_p(function(*wide))

    def _tensor(self, context, kind, array):
        tensor = self._call("ggml_new_tensor_2d", context, kind, WIDTH, len(array))
        ctypes.memmove(self._call("ggml_get_data", tensor), array.ctypes, array.nbytes)
        return tensor

    def matmuls(self, stack, matrix, kind, rows):
        """Functions that multiply the matrix as it is, and repacked."""
        for repack in (False, True):
            # numpy asks for huge pages, as Foredraft does. Filling them spares the runs a fault.
            memory = np.ones(2 * UNCACHED_BYTES, np.uint8)
            context = self._call("ggml_init", ggml_init_params(memory.size, memory.ctypes.data))
            stack.callback(lambda context=context, _=memory: self._call("ggml_free", context))
            weights = self._tensor(context, kind, matrix)
            if repack:
                self._call("iqk_repack_tensor", weights)
            inputs = self._tensor(context, Type.F32, noise(rows, WIDTH))
            product = self._call("ggml_mul_mat", context, weights, inputs)
            graph = self._call("ggml_new_graph", context)
            self._call("ggml_build_forward_expand", graph, product)
            yield partial(self._call, "ggml_graph_compute_with_ctx", context, graph, 1)


def matmul(matrix, kind, rows, graph):
    return graph.apply("mul_mat", graph.weights(matrix, kind), graph.input(noise(rows, WIDTH)))


def cell(amount, seconds):
    stock, ours, *peers = amount / seconds / 1e9
    return f"{ours:.3g} ({stock:.3g}" + (f"; {max(peers):.3g})" if peers else ")")


def report_matmuls(timed, kinds, peer):
    def seconds(matrix, kind, rows):
        with ExitStack() as stack:
            others = list(peer.matmuls(stack, matrix, kind, rows)) if peer else []
            return timed(partial(matmul, matrix, kind, rows), others=others)

    print("| Weights | 1 row, GB/s | 4 rows, GB/s | Prefill, G/s |\n|---|---|---|---|")
    for kind in kinds:
        panel = random_weights(kind, 32, WIDTH)
        large, small = np.tile(panel, (UNCACHED_BYTES // panel.nbytes, 1)), np.tile(panel, (32, 1))
        cells = [cell(large.nbytes, seconds(large, kind, rows)) for rows in (1, 4)]
        cells.append(cell(len(small) * WIDTH * PREFILL_ROWS, seconds(small, kind, PREFILL_ROWS)))
        print(f"| {kind.name} |", " | ".join(cells), "|", flush=True)


def set_up(parser):
    """Parses the options, and gives them `timed`: best_seconds of the other device and ours."""
    parser.add_argument("--rounds", type=int, default=3)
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
    options.timed = partial(best_seconds, devices, rounds=options.rounds)
    print(f"{variant}, with {options.against or 'stock'} first in brackets\n")
    return options


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {kind.name: kind for kind in (*PACKED_TYPES, *FLOAT_TYPES)}
    parser.add_argument("--types", nargs="+", choices=kinds, help="only these")
    parser.add_argument("--peer", type=Peer, help="ik_llama.cpp's libggml.so, on Linux")
    options = set_up(parser)
    report_matmuls(options.timed, map(kinds.get, options.types or kinds), options.peer)


if __name__ == "__main__":
    main()
