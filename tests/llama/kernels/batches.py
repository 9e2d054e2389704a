"""Runs one token sequence through a model in several ways, and prints which changed its logits.

A script, because the kernels replace llama.cpp's CPU device for the whole process.
"""

import ctypes
import json
import sys
from pathlib import Path

import llama_cpp
import numpy as np

from foredraft.llama import kernels, library


class Context:
    def __init__(self, model, threads):
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = 1024, 4, True
        params.n_threads = params.n_threads_batch = threads
        self.handle = llama_cpp.llama_init_from_model(model, params)
        self.memory = llama_cpp.llama_get_memory(self.handle)
        self.width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.batch = llama_cpp.llama_batch_init(512, 0, 1)

    def decode(self, **tokens_by_sequence):
        """Append tokens to sequences a, b and c in one batch, and return sequence a's logits."""
        batch, wanted = self.batch, []
        batch.n_tokens = 0
        for name, tokens in tokens_by_sequence.items():
            sequence = "abc".index(name)
            start = llama_cpp.llama_memory_seq_pos_max(self.memory, sequence) + 1
            for position, token in enumerate(tokens, start):
                row = batch.n_tokens
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, name == "a"
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.n_tokens += 1
                wanted += [row] * (name == "a")
        assert llama_cpp.llama_decode(self.handle, batch) == 0
        rows = [llama_cpp.llama_get_logits_ith(self.handle, row) for row in wanted]
        return [np.ctypeslib.as_array(row, (self.width,)).copy() for row in rows]

    def drop(self, name):
        llama_cpp.llama_memory_seq_rm(self.memory, "abc".index(name), -1, -1)


def at_once(context, tokens):
    return context.decode(a=tokens)


def in_pieces(context, tokens):
    pieces = np.split(tokens, np.cumsum([1, 1, 2, 3, 1, 7, 16, 1, 33, 1]))
    return [row for piece in pieces for row in context.decode(a=piece)]


def among_others(context, tokens):
    """Dropping c opens holes below a's cells, so their order is not that of its positions."""
    context.decode(c=tokens[:21][::-1])
    rows = context.decode(b=tokens[5:8], a=tokens[:30])
    context.drop("c")
    rows += context.decode(a=tokens[30:34], b=tokens[:4])
    rows += context.decode(c=tokens[:1], a=tokens[34:35], b=tokens[:1])
    context.drop("b")
    return rows + context.decode(a=tokens[35:], c=tokens[:9])


def restored(context, tokens):
    """The saved cells come back over others that attention has already read."""
    rows = context.decode(a=tokens[:40])
    size = llama_cpp.llama_state_seq_get_size(context.handle, 0)
    state = (ctypes.c_uint8 * size)()
    assert llama_cpp.llama_state_seq_get_data(context.handle, state, size, 0)
    context.drop("a")
    context.decode(a=tokens[::-1])
    assert llama_cpp.llama_state_seq_set_data(context.handle, state, size, 0)
    return rows + context.decode(a=tokens[40:])


def ways_that_differ(path):
    params = llama_cpp.llama_model_default_params()
    kernels.prepare_model_params(params)
    model = library.load_model(path, params)
    results = {}
    for way, threads in [(at_once, 1), (in_pieces, 1), (among_others, 2), (restored, 1)]:
        context = Context(model, threads)
        tokens = np.random.default_rng(0).integers(0, context.width, 75)
        results[way.__name__] = np.array(way(context, tokens))
        llama_cpp.llama_free(context.handle)
    expected = results.pop("at_once")
    assert np.isfinite(expected).all()
    assert not np.array_equal(expected[0], expected[1])
    return [way for way, rows in results.items() if rows.tobytes() != expected.tobytes()]


def main(mode, *paths):
    library.initialize()
    status = kernels.activate(invariant=mode == "invariant")
    changed = {path.name: ways for path in map(Path, paths) if (ways := ways_that_differ(path))}
    promised = kernels.is_batch_invariant()
    print(json.dumps({"kernels": status.name, "changed": changed, "promised": promised}))


if __name__ == "__main__":
    main(*sys.argv[1:])
