"""A llama.cpp context behind the `Runner` protocol."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import llama_cpp
import numpy as np

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.contracts.recipe import CacheType
from foredraft.contracts.runner import ROOT, Logits, Rollback, RunnerLimits, Span, State
from foredraft.llama import library
from foredraft.llama.batch import Batch
from foredraft.llama.model import LlamaModel
from foredraft.llama.snapshot_order import order_for_snapshots

_BYTES = ctypes.POINTER(ctypes.c_uint8)
_PARTIAL_ONLY = 1


@dataclass(frozen=True)
class ContextSettings:
    cells: int
    slots: int
    batch_rows: int = 512
    ubatch_rows: int = 512
    output_rows: int = 128
    threads: int = 1
    batch_threads: int = 1
    flash_attn: bool = True
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    # Tokens that a recurrent model should be able to take back without a saved state.
    snapshots: int = 0
    spare_branches: int = 0
    idle_cells_are_free: bool = False

    def native(self) -> llama_cpp.llama_context_params:
        params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
        params.n_ctx = self.cells
        params.n_batch = self.batch_rows
        params.n_ubatch = self.ubatch_rows
        params.n_outputs_max = min(self.output_rows, self.batch_rows)
        params.n_seq_max = self.slots + self.spare_branches
        # llama.cpp aborts unless a micro-batch is longer than the snapshots' span.
        params.n_rs_seq = max(0, min(self.snapshots, self.ubatch_rows - 2))
        params.n_threads = self.threads
        params.n_threads_batch = self.batch_threads
        params.flash_attn_type = int(self.flash_attn)
        params.type_k = library.ggml_type(self.cache_type_k)
        params.type_v = library.ggml_type(self.cache_type_v)
        # With a stream per sequence, spans of unequal length would split into several passes.
        params.kv_unified = True
        # Only the window is kept; `truncate` checks that it is still there.
        params.swa_full = False
        params.no_perf = True
        return params


class LlamaRunner:
    """Use it from one thread."""

    def __init__(
        self,
        model: LlamaModel,
        settings: ContextSettings,
        params: llama_cpp.llama_context_params | None = None,
    ) -> None:
        context = llama_cpp.llama_init_from_model(model.native, params or settings.native())
        if context is None:
            raise ModelLoadError(
                f"Cannot create a context of {settings.cells} tokens for {model.path.name}: "
                f"{library.take_errors()}"
            )
        self.model = model
        self.settings = settings
        self.native = context
        self._memory = llama_cpp.llama_get_memory(context)
        self.limits = self._read_limits()
        self._batch = Batch(self.limits.batch_rows, 1 + settings.spare_branches)
        # By slot, for each guess of a tree: the sequence ids of the leaves below it.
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
        )

    def close(self) -> None:
        llama_cpp.llama_free(self.native)

    def set_threads(self, threads: int, batch_threads: int) -> None:
        llama_cpp.llama_set_n_threads(self.native, threads, batch_threads)

    def decode(self, spans: Sequence[Span]) -> Logits:
        if self.limits.snapshot_rows:
            calls, self._undoable = order_for_snapshots(
                spans, self.limits.snapshot_rows, llama_cpp.llama_n_ubatch(self.native)
            )
            self.was_split = len(calls) > 1
            if self.was_split:
                return self._decode_in_parts(spans, calls)
        return self._decode(spans)

    def _decode_in_parts(self, spans: Sequence[Span], calls: list[list[int]]) -> Logits:
        rows = [0, *accumulate(span.rows for span in spans)]
        outputs = [0, *accumulate(span.output_rows for span in spans)]
        logits = np.empty((outputs[-1], self.model.vocabulary.size), np.float32)
        for call in calls:
            places = [n for index in call for n in range(outputs[index], outputs[index + 1])]
            logits[places] = self._decode([spans[index] for index in call])
            for reader in self.part_readers:
                reader([n for index in call for n in range(rows[index], rows[index + 1])])
        return logits

    def _decode(self, spans: Sequence[Span]) -> Logits:
        self._open_batch(spans)
        spare = self.limits.slots
        for span in spans:
            first = self._batch.add(span)
            if span.parents is not None:
                spare = self._branch(span, span.parents, first, spare)
        try:
            return self._run(self._batch.native, spans)
        except ModelFailedError:
            self._branches.clear()
            for branch in range(self.limits.slots, spare):
                self._remove(branch, 0)
            raise

    def _open_batch(self, spans: Sequence[Span]) -> None:
        outputs = sum(span.output_rows for span in spans)
        rows = sum(span.rows for span in spans)
        if rows > self.limits.batch_rows or outputs > self.limits.output_rows:
            # llama.cpp would abort.
            raise ModelFailedError(f"A pass of {rows} rows and {outputs} outputs is too large.")
        self._batch.clear()

    def _run(self, batch: llama_cpp.llama_batch, spans: Sequence[Span]) -> Logits:
        if status := llama_cpp.llama_decode(self.native, batch):
            raise ModelFailedError(
                f"llama.cpp failed to decode ({status}): {library.take_errors()}"
            )
        outputs = sum(span.output_rows for span in spans)
        if not outputs:
            llama_cpp.llama_synchronize(self.native)
            return np.empty((0, self.model.vocabulary.size), np.float32)
        logits = llama_cpp.llama_get_logits(self.native)
        return library.floats(logits, outputs, self.model.vocabulary.size)

    def _branch(self, span: Span, parents: Sequence[int], first: int, spare: int) -> int:
        """Gives each leaf a sequence id, and each row the ids of all the leaves below it."""
        inner = set(parents)
        leaves = [node for node in range(len(parents)) if node not in inner]
        ids = [span.slot, *range(spare, spare + len(leaves) - 1)]
        below: list[list[int]] = [[] for _ in parents]
        for node, leaf_id in zip(leaves, ids, strict=True):
            while node != ROOT:
                below[node].append(leaf_id)
                node = parents[node]
        for leaf_id in ids[1:]:
            self.share(span.slot, leaf_id, span.start)
        for offset in range(len(span.tokens)):
            self._batch.place(first + offset, span.start + offset, ids)
        positions = {ROOT: span.start + len(span.tokens) - 1}
        for node, parent in enumerate(parents):
            positions[node] = positions[parent] + 1
            self._batch.place(first + len(span.tokens) + node, positions[node], below[node])
        self._branches[span.slot] = below
        return spare + len(leaves) - 1

    def keep_branch(self, span: Span, path: Sequence[int]) -> None:
        below = self._branches.pop(span.slot)
        fork = span.start + len(span.tokens)
        if path and span.slot not in below[path[-1]]:
            self._remove(span.slot, fork)
            llama_cpp.llama_memory_seq_cp(self._memory, below[path[-1]][0], span.slot, fork, -1)
        self._remove(span.slot, fork + len(path))
        for leaf_id in {leaf_id for ids in below for leaf_id in ids} - {span.slot}:
            self._remove(leaf_id, 0)

    def truncate(self, slot: int, length: int) -> bool:
        snapshots_lost = self.limits.snapshot_rows and slot not in self._undoable
        if snapshots_lost and 0 < length < self.held(slot):
            return False
        if not self._remove(slot, length):
            return False
        if length == 0 or self.limits.rollback != "window":
            return True
        # The removal reports success even when the window before `length` is gone.
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return bool(0 <= oldest <= max(0, length - self.limits.window + 1))

    def _remove(self, slot: int, start: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, start, -1))

    def share(self, source: int, target: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def state_size(self, slot: int, flags: int = 0) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.native, slot, flags))

    def save(self, slot: int, *, partial: bool) -> State:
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
        """How many tokens llama.cpp itself counts in the slot."""
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, slot)) + 1
