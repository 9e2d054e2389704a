"""A llama.cpp context behind the `Runner` protocol."""

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any

import llama_cpp
import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import (
    ROOT,
    BatchEntry,
    Embeddings,
    Logits,
    PendingPass,
    Rollback,
    Rows,
    Runner,
    RunnerLimits,
    State,
)
from foredraft.llama import library
from foredraft.llama.batch import Batch, order_for_snapshots
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.model import LlamaModel
from foredraft.llama.top_candidates import CANDIDATES, TopCandidates

_BYTES = ctypes.POINTER(ctypes.c_uint8)
_PARTIAL_ONLY = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class LlamaRunner(Runner):
    """Use it from one thread."""

    def __init__(
        self,
        model: LlamaModel,
        settings: ContextSettings,
        params: llama_cpp.llama_context_params | None = None,
    ) -> None:
        self.log: list[str] = []
        self.top = TopCandidates()
        params = params or settings.native()
        if settings.candidate_rows:
            self.top.reserve(params)
        with library.listening(self.log.append):
            context = self.top.context = model.new_context(params)
        self.top.turn_off({0})
        self.model = model
        self.settings = settings
        self.native = context
        self._memory = llama_cpp.llama_get_memory(context)
        self.limits = self._read_limits()
        self._batch = Batch(self.limits.batch_rows, 1 + settings.spare_branches)
        # By slot, for each node of a tree: the sequence ids of the leaves below it.
        self._branches: dict[int, list[list[int]]] = {}
        # The slots whose snapshots are known to be their own.
        self._undoable: set[int] = set()
        # Whether the last pass took several calls, each of which overwrites llama.cpp's buffers.
        # After each such call, the readers are told which rows of the pass the buffers hold.
        self.was_split = False
        self.part_readers: list[Callable[[list[int]], None]] = []

    def _read_limits(self) -> RunnerLimits:
        snapshots = llama_cpp.llama_n_rs_seq(self.native)
        rollback: Rollback = "truncate"
        if snapshots:
            rollback = "snapshot"
        elif self.model.recurrent:
            rollback = "restore"
        elif self.model.window:
            rollback = "window"
        # A later micro-batch could overwrite the window that an earlier one's rollback needs.
        read_rows = llama_cpp.llama_n_ubatch if self.model.window else llama_cpp.llama_n_batch
        batch_rows = read_rows(self.native)
        candidate_rows = min(self.settings.candidate_rows, self.settings.output_rows, batch_rows)
        return RunnerLimits(
            cells=llama_cpp.llama_n_ctx_seq(self.native),
            slots=self.settings.slots,
            batch_rows=batch_rows,
            output_rows=min(self.settings.output_rows, batch_rows),
            rollback=rollback,
            snapshot_rows=snapshots + 1 if snapshots else 0,
            window=self.model.window,
            spare_branches=self.settings.spare_branches if rollback == "truncate" else 0,
            idle_cells_are_free=self.settings.idle_cells_are_free,
            ubatch_rows=llama_cpp.llama_n_ubatch(self.native),
            captures_graphs=self.settings.captures_graphs,
            candidates=min(CANDIDATES, self.model.vocabulary.size) if candidate_rows else 0,
            candidate_rows=candidate_rows,
        )

    def close(self) -> None:
        llama_cpp.llama_free(self.native)
        self.top.close()

    def fetch_whole_rows(self) -> None:
        """From now on. Call it before anything has kept `limits`."""
        self.top.turn_off(set(range(self.limits.slots)))
        self.settings = replace(self.settings, candidate_rows=0)
        self.limits = self._read_limits()

    def suppressed_tokens(self) -> tuple[int, ...]:
        count = ctypes.c_int32()
        vocabulary: Any = llama_cpp.llama_model_get_vocab(self.model.native)
        tokens: Any = llama_cpp.llama_vocab_get_suppress_tokens(vocabulary, ctypes.pointer(count))
        return tuple(t for t in tokens[: count.value] if 0 <= t < self.model.vocabulary.size)

    @property
    def short_of_cores(self) -> bool:
        cores = self.settings.free_cores
        return cores is not None and cores.count < self.settings.batch_threads

    def set_threads(self, threads: int, batch_threads: int) -> None:
        self.model.set_threads(self.native, threads, batch_threads)

    def decode(self, entries: Sequence[BatchEntry]) -> Logits:
        return self.submit(entries).wait().values

    def submit(self, entries: Sequence[BatchEntry], *, candidates: bool = False) -> PendingPass:
        calls = self._calls(entries)
        self.was_split = len(calls) > 1
        top = self._choose_output(entries, candidates)
        if self.was_split:
            return PendingPass(lambda: self._decode_in_parts(entries, calls, top))
        # On a CPU, and between a prompt's micro-batches, llama_decode keeps the thread. The
        # caller's own work should not wait for that.
        if not self.settings.asynchronous or sum(e.rows for e in entries) > self.limits.output_rows:
            return PendingPass(lambda: self._decode(entries, top))
        started = time.perf_counter()
        self._start(entries)
        return PendingPass(lambda: self._read(entries, top), started)

    def _calls(self, entries: Sequence[BatchEntry]) -> list[list[int]]:
        """The entries for each call of llama_decode, which takes tokens or embeddings."""
        embedded = [[index] for index, entry in enumerate(entries) if entry.embeddings]
        text = [index for index, entry in enumerate(entries) if not entry.embeddings]
        if not text:
            self._undoable = set()
            return embedded
        if not self.limits.snapshot_rows:
            return [*embedded, text]
        calls, self._undoable = order_for_snapshots(
            [entries[index] for index in text],
            self.limits.snapshot_rows,
            llama_cpp.llama_n_ubatch(self.native),
        )
        return embedded + [[text[index] for index in call] for call in calls]

    def _choose_output(self, entries: Sequence[BatchEntry], candidates: bool) -> bool:
        """Whether the pass will yield top candidates."""
        limits = self.limits
        if not limits.candidates:
            return False
        slots = {entry.slot for entry in entries if entry.output_rows}
        # A tree's spare sequences have no sampler, so its micro-batch comes back as logits.
        tree = any(entry.parents is not None for entry in entries)
        whole = not self.was_split and sum(e.rows for e in entries) <= (limits.ubatch_rows or 0)
        fits = all(entry.output_rows <= limits.candidate_rows for entry in entries)
        if candidates and fits and (whole or not tree) and self.top.turn_on(slots):
            return not tree
        self.top.turn_off(slots)
        return False

    def _decode_in_parts(
        self, entries: Sequence[BatchEntry], calls: list[list[int]], top: bool
    ) -> Rows:
        rows = [0, *accumulate(entry.rows for entry in entries)]
        outputs = [0, *accumulate(entry.output_rows for entry in entries)]
        shape = outputs[-1], self.limits.candidates if top else self.model.vocabulary.size
        values, ids = np.empty(shape, np.float32), np.empty(shape, np.int32) if top else None
        for call in calls:
            places = [n for index in call for n in range(outputs[index], outputs[index + 1])]
            values[places], own_ids = self._decode([entries[index] for index in call], top)
            if ids is not None and own_ids is not None:
                ids[places] = own_ids
            for reader in self.part_readers:
                reader([n for index in call for n in range(rows[index], rows[index + 1])])
        return values, ids

    def _decode(self, entries: Sequence[BatchEntry], top: bool) -> Rows:
        self._start(entries)
        return self._read(entries, top)

    def _start(self, entries: Sequence[BatchEntry]) -> None:
        self._open_batch(entries)
        spare = self.limits.slots
        for entry in entries:
            first = self._batch.add(entry)
            if entry.parents is not None:
                spare = self._branch(entry, entry.parents, first, spare)
        if embeddings := entries[0].embeddings:
            self._run_embeddings(embeddings)
            return
        try:
            self._run(self._batch.native)
        except ModelFailedError:
            self._branches.clear()
            for branch in range(self.limits.slots, spare):
                self._remove(branch, 0)
            raise

    def _run_embeddings(self, embeddings: Embeddings) -> None:
        if embeddings.causal:
            self._run(self._batch.with_embeddings(embeddings))
            return
        llama_cpp.llama_set_causal_attn(self.native, False)
        try:
            self._run(self._batch.with_embeddings(embeddings))
        finally:
            llama_cpp.llama_set_causal_attn(self.native, True)

    def _read(self, entries: Sequence[BatchEntry], top: bool) -> Rows:
        rows: Rows
        if top:
            rows = self.top.read(self._batch.output_indices(), self.limits.candidates)
        else:
            rows = self._logits(entries), None
        self.model.check_files()
        return rows

    def _open_batch(self, entries: Sequence[BatchEntry]) -> None:
        outputs = sum(entry.output_rows for entry in entries)
        rows = sum(entry.rows for entry in entries)
        if rows > self.limits.batch_rows or outputs > self.limits.output_rows:
            # llama.cpp would abort.
            raise ModelFailedError(f"A pass of {rows} rows and {outputs} outputs is too large.")
        self._batch.clear()

    def _run(self, batch: llama_cpp.llama_batch) -> None:
        cores, best = self.settings.free_cores, (self.settings.threads, self.settings.batch_threads)
        with cores.in_use(min(best)) if cores else nullcontext() as most:
            if most:
                self.set_threads(*(min(most, count) for count in best))
            status = llama_cpp.llama_decode(self.native, batch)
        library.check(status, "decode")

    def _logits(self, entries: Sequence[BatchEntry]) -> Logits:
        """Waits for the device."""
        outputs = sum(entry.output_rows for entry in entries)
        if not outputs:
            llama_cpp.llama_synchronize(self.native)
            return np.empty((0, self.model.vocabulary.size), np.float32)
        logits = llama_cpp.llama_get_logits(self.native)
        return library.floats(logits, outputs, self.model.vocabulary.size)

    def _branch(self, entry: BatchEntry, parents: Sequence[int], first: int, spare: int) -> int:
        """Gives each leaf a sequence id, and each row the ids of all the leaves below it."""
        inner = set(parents)
        leaves = [node for node in range(len(parents)) if node not in inner]
        ids = [entry.slot, *range(spare, spare + len(leaves) - 1)]
        below: list[list[int]] = [[] for _ in parents]
        for node, leaf_id in zip(leaves, ids, strict=True):
            while node != ROOT:
                below[node].append(leaf_id)
                node = parents[node]
        for leaf_id in ids[1:]:
            self.share(entry.slot, leaf_id, entry.position)
        for offset in range(len(entry.tokens)):
            self._batch.place(first + offset, entry.position + offset, ids)
        positions = {ROOT: entry.position + len(entry.tokens) - 1}
        for node, parent in enumerate(parents):
            positions[node] = positions[parent] + 1
            self._batch.place(first + len(entry.tokens) + node, positions[node], below[node])
        self._branches[entry.slot] = below
        return spare + len(leaves) - 1

    def keep_branch(self, entry: BatchEntry, accepted: Sequence[int]) -> None:
        below = self._branches.pop(entry.slot)
        fork = entry.position + len(entry.tokens)
        if accepted and entry.slot not in below[accepted[-1]]:
            self._remove(entry.slot, fork)
            llama_cpp.llama_memory_seq_cp(
                self._memory, below[accepted[-1]][0], entry.slot, fork, -1
            )
        self._remove(entry.slot, fork + len(accepted))
        for leaf_id in {leaf_id for ids in below for leaf_id in ids} - {entry.slot}:
            self._remove(leaf_id, 0)

    def truncate(self, slot: int, position: int) -> bool:
        snapshots_lost = self.limits.snapshot_rows and slot not in self._undoable
        if snapshots_lost and 0 < position < self.held(slot):
            return False
        if not self._remove(slot, position):
            return False
        if position == 0 or self.limits.rollback != "window":
            return True
        # The removal reports success even when the window before `position` is gone.
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return bool(0 <= oldest <= max(0, position - self.limits.window + 1))

    def _remove(self, slot: int, start: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, start, -1))

    def share(self, source: int, target: int, position: int, first: int = 0) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, first, position)

    def state_size(self, slot: int, flags: int = 0) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.native, slot, flags))

    def save(self, slot: int, *, partial: bool) -> State:
        # A drafter's failure need not end the process, and its cells are saved with the target's.
        if any(file.changed for file in self.model.mapped_files):
            self.model.check_files()
        flags = _PARTIAL_ONLY if partial else 0
        state = np.empty(self.state_size(slot, flags), np.uint8)
        data = state.ctypes.data_as(_BYTES)
        written = llama_cpp.llama_state_seq_get_data_ext(self.native, data, state.size, slot, flags)
        return state[:written]

    def restore(self, slot: int, state: State, *, partial: bool) -> bool:
        self._undoable.discard(slot)
        flags = _PARTIAL_ONLY if partial else 0
        data = state.ctypes.data_as(_BYTES)
        return bool(
            llama_cpp.llama_state_seq_set_data_ext(self.native, data, state.size, slot, flags)
        )

    def held(self, slot: int) -> int:
        """The position after the last one that llama.cpp holds for the slot."""
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, slot)) + 1
