"""Runs the graph tests on the kernels of another CPU: each graph goes to emulated.c and back."""

import ctypes
import re
import struct
import subprocess
from ctypes import c_char_p, c_int, c_size_t, c_uint64

import gguf
import numpy as np
import pytest

from foredraft.llama.kernels.graph import CODEBOOK_TYPES, Graph, stock_device
from foredraft.llama.kernels.native import Library
from foredraft.llama.library import call
from scripts.pin import ABI

# The command that runs emulated.c, and the variants that it has.
EMULATOR_VARIABLE, VARIANTS_VARIABLE = "FOREDRAFT_TEST_EMULATOR", "FOREDRAFT_TEST_VARIANTS"
# struct ggml_tensor in 64-bit words: how many, and which are its buffer, its links and its data.
WORDS, BUFFER, LINKS, VIEWED, DATA = 42, 1, range(19, 30), 29, 31
TYPE_COUNT = int(re.search(r"GGML_TYPE_COUNT = (\d+)", ABI.read_text())[1])


def numbers(*values):
    return struct.pack(f"{len(values)}Q", *values)


def codebook(kind):
    """As codebooks.h has it."""
    quant = getattr(gguf.quants, kind.name)
    quant.init_grid()
    codes = np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape))
    shifts = [12, 8, 4, 0, 14, 10, 6, 2][: codes.shape[1]]
    return (codes << shifts).sum(axis=1).astype(np.uint16).tobytes()


def preamble():
    sizes = [gguf.GGML_QUANT_SIZES.get(kind, (1, 1)) for kind in range(TYPE_COUNT)]
    return b"".join(map(codebook, CODEBOOK_TYPES)) + np.uint64(sizes).tobytes()


def describe(graph, threads):
    """The message for a graph, and the address and size of each buffer that it sends."""
    count = call("graph_n_nodes", graph, returns=c_int)
    tensors, buffers, records = [call("graph_node", graph, i) for i in range(count)], [], []

    def number(items, item):
        if item not in items:
            items.append(item)
        return items.index(item) + 1

    for tensor in tensors:
        words = list((c_uint64 * WORDS).from_address(tensor))
        if words[VIEWED]:
            words[BUFFER] = (c_uint64 * WORDS).from_address(words[VIEWED])[BUFFER]
        words[DATA] -= call("backend_buffer_get_base", words[BUFFER])
        words[BUFFER] = number(buffers, words[BUFFER])
        for link in LINKS:
            words[link] = words[link] and number(tensors, words[link])
        records.append(numbers(*words))
    message, memory = [numbers(threads, len(buffers), len(tensors), count)], []
    for buffer in buffers:
        base = call("backend_buffer_get_base", buffer)
        size = call("backend_buffer_get_size", buffer, returns=c_size_t)
        is_packed = call("backend_buffer_name", buffer, returns=c_char_p) == b"CPU_Panels"
        usage = call("backend_buffer_get_usage", buffer, returns=c_int)
        message += [numbers(is_packed, usage, size), ctypes.string_at(base, size)]
        memory.append((base, size))
    return b"".join(message + records), memory


class EmulatedLibrary(Library):
    """This machine's library builds each graph and packs its weights. The emulator computes it."""

    def __init__(self, path, command, variants, monkeypatch):
        super().__init__(path)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._emulators = {name: subprocess.Popen([*command, name], **pipes) for name in variants}
        for emulator in self._emulators.values():
            emulator.stdin.write(preamble())
        recompute = Graph.recompute
        monkeypatch.setattr(Graph, "recompute", lambda graph: self._compute(graph, recompute))

    def variants(self):
        return list(self._emulators)

    def configure(self, variant, *, invariant):
        self._emulator = self._emulators[variant]
        return super().configure(super().variants()[0], invariant=invariant)

    def close(self):
        for emulator in self._emulators.values():
            emulator.communicate()

    def _compute(self, graph, recompute):
        message, memory = describe(graph._graph, graph.threads)
        recompute(graph)
        if graph._device == stock_device():
            return
        self._emulator.stdin.write(message)
        self._emulator.stdin.flush()
        (needed_ggml,) = self._emulator.stdout.read(1)
        for base, size in memory:
            ctypes.memmove(base, self._emulator.stdout.read(size), size)
        if needed_ggml:
            pytest.skip("the emulator has no stock kernels")
