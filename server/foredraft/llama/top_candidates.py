"""Has the device pick each row's highest logits, so that only those cross to the host."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.runner import Logits
from foredraft.llama import library

CANDIDATES = 64


class TopCandidates:
    """Each change of a slot's sampler makes llama.cpp plan its buffers again, so they stay on
    until a pass needs otherwise."""

    # Set once it has been made.
    context: llama_cpp.llama_context_p

    def __init__(self) -> None:
        self._chains: dict[int, llama_cpp.llama_sampler_p] = {}
        self._refused = False
        # False once whole rows have come in place of candidates.
        self.on_device = True

    def reserve(self, params: llama_cpp.llama_context_params) -> None:
        """Has a context start with a sampler, so that a dry run counts the buffers that it takes.

        llama.cpp does not say if it refuses this one, so call `turn_off` before the first pass.
        """
        chain = ctypes.cast(self._new_chain(0), ctypes.c_void_p)
        params.samplers = ctypes.pointer(llama_cpp.llama_sampler_seq_config(0, chain))
        params.n_samplers = 1

    def _new_chain(self, slot: int) -> "llama_cpp.llama_sampler_p":
        params = llama_cpp.llama_sampler_chain_default_params()
        chain = self._chains[slot] = llama_cpp.llama_sampler_chain_init(params)
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(CANDIDATES))
        return self._chains[slot]

    def turn_on(self, slots: set[int]) -> bool:
        """False if this context cannot sample on its device."""
        if self._refused or slots <= self._chains.keys():
            return not self._refused
        # Every sampler adds to the graph of every pass.
        self.turn_off(self._chains.keys() - slots)
        for slot in slots - self._chains.keys():
            chain = self._new_chain(slot)
            self._refused |= not llama_cpp.llama_set_sampler(self.context, slot, chain)
        return not self._refused

    def turn_off(self, slots: set[int]) -> None:
        for slot in slots & self._chains.keys():
            llama_cpp.llama_set_sampler(self.context, slot, None)
            llama_cpp.llama_sampler_free(self._chains.pop(slot))

    def read(self, rows: list[int], count: int) -> tuple[Logits, NDArray[np.int32]]:
        """The logits and token ids for these rows of the batch. Waits for the device."""
        llama_cpp.llama_synchronize(self.context)
        logits = np.empty((len(rows), count), np.float32)
        ids = np.empty((len(rows), count), np.int32)
        for index, row in enumerate(rows):
            size = llama_cpp.llama_get_sampled_logits_count_ith(self.context, row)
            values = llama_cpp.llama_get_sampled_logits_ith(self.context, row)
            if size == count:
                logits[index] = values[:count]
                ids[index] = llama_cpp.llama_get_sampled_candidates_ith(self.context, row)[:count]
                continue
            # llama.cpp takes the sampler even where the device has no top-k, and sends whole rows.
            self.on_device = False
            whole = library.floats(values, 1, size)[0]
            ids[index] = np.argpartition(whole, -count)[-count:]
            logits[index] = whole[ids[index]]
        return logits, ids

    def close(self) -> None:
        """After the context has been freed."""
        while self._chains:
            llama_cpp.llama_sampler_free(self._chains.popitem()[1])
