"""Decides which sequences run, and which of their tokens go into the next pass."""

import time
from collections import deque

from foredraft.contracts.runner import BatchEntry
from foredraft.engine.batch import (
    PrefillChunk,
    ScheduledSequence,
    SchedulerOutput,
    Verified,
)
from foredraft.engine.sequence import Branch, Sequence, Status
from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.prefix_cache import PrefixCache
from foredraft.kv_cache.saved_state import common_prefix
from foredraft.speculation.cost_curve import CostCurve

# Cells that each running sequence must have to grow into before another is let in.
_HEADROOM = 64
# A prompt waits for another's prefill if that will save it this many tokens.
_WORTH_WAITING_FOR = 32
# The longest that a prompt's chunk should keep other requests waiting for their next token.
_SHARED_CHUNK_SECONDS, _LEAST_SHARED_CHUNK = 0.3, 64


class Scheduler:
    def __init__(
        self, kv_cache: KvCache, prefix_cache: PrefixCache, parallel: int, curve: CostCurve
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        # Oldest first.
        self.running: list[Sequence] = []
        self._kv_cache = kv_cache
        self._limits = kv_cache.limits
        self._prefix_cache = prefix_cache
        self._parallel = parallel
        self._curve = curve

    def schedule(self) -> SchedulerOutput:
        self._admit()
        while True:
            batch = self._fill()
            rows = self._limits.batch_rows - batch.spare_rows
            if self._prefix_cache.make_room(rows):
                break
            self._preempt(self.running[-1])
        outputs = sum(len(scheduled.entries) for scheduled in batch.sampling)
        spare = min(batch.spare_rows, self._limits.output_rows - outputs)
        self._prefix_cache.make_room(rows + spare)
        spare = min(spare, self._kv_cache.free_cells - rows)
        return SchedulerOutput(batch.sampling, batch.chunks, spare)

    def update(self, batch: SchedulerOutput, results: list[Verified]) -> None:
        """Keeps what the pass computed of committed tokens, and takes back the rest."""
        for result in results:
            entries = result.scheduled.entries
            for branch, entry in zip(result.sequence.branches, entries, strict=True):
                branch.num_computed_tokens = self._kv_cache.commit(entry, result.accepted)
        for chunk in batch.chunks:
            branch = next(b for b in chunk.sequence.branches if b.slot == chunk.entry.slot)
            branch.num_computed_tokens = self._kv_cache.commit(chunk.entry)
            if branch.num_computed_tokens in branch.checkpoint_positions:
                self._kv_cache.checkpoint(branch.slot)

    def sequences_of(self, request_id: str) -> list[Sequence]:
        return [s for s in (*self.running, *self.waiting) if s.request.id == request_id]

    def retire(self, sequence: Sequence, *, keep: bool = True) -> None:
        """Takes the sequence out for good. With `keep`, what it computed stays cached."""
        if sequence.status is Status.RUNNING:
            self._release(sequence, keep=keep, must_swap=False)
        else:
            self.waiting.remove(sequence)
        if sequence.status is not Status.WAITING:
            for drafter in sequence.draft_state.drafters:
                drafter.end(sequence)
        sequence.status = Status.FINISHED

    def _preempt(self, sequence: Sequence) -> None:
        """The pool is full, so the sequence goes back to the head of the queue."""
        self._release(sequence, keep=True, must_swap=True)
        sequence.status = Status.PREEMPTED
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence, *, keep: bool, must_swap: bool) -> None:
        self.running.remove(sequence)
        for branch in sequence.branches:
            self._prefix_cache.release(branch.slot, keep=keep, must_swap=must_swap)
            branch.slot, branch.num_computed_tokens = -1, 0

    def _admit(self) -> None:
        for sequence in list(self.waiting) if len(self.running) < self._parallel else ():
            if self._will_be_computed(sequence):
                continue
            if len(self.running) >= self._parallel or not self._fits(sequence):
                return
            self.waiting.remove(sequence)
            self._start(sequence)

    def _will_be_computed(self, sequence: Sequence) -> bool:
        """Whether a running prefill is about to compute much of this prompt."""
        request = sequence.request
        for other in self.running:
            if other.generated or other.request.cache_salt != request.cache_salt:
                continue
            if other.request is request:
                return True
            if request.cache_prompt and self._kv_cache.capabilities.can_share:
                known = self._prefix_cache.known(sequence.tokens, request.cache_salt)
                if common_prefix(other.tokens, sequence.tokens) - known > _WORTH_WAITING_FOR:
                    return True
        return False

    def _fits(self, sequence: Sequence) -> bool:
        if not self.running:
            return True
        kv_cache, request = self._kv_cache, sequence.request
        branches = [branch for other in self.running for branch in other.branches]
        if len(branches) + len(sequence.branches) > self._limits.slots:
            return False
        needed = kv_cache.used_cells([branch.slot for branch in branches])
        needed += sum(branch.num_uncomputed_tokens for branch in (*branches, *sequence.branches))
        if kv_cache.capabilities.can_share:
            # Cells that it will share with a running sequence are already counted.
            needed -= max(
                common_prefix(kv_cache.tokens[other.slot], sequence.tokens)
                if other.request is request
                or (request.cache_prompt and other.request.cache_salt == request.cache_salt)
                else 0
                for other in self.running
            )
        for other in (*self.running, sequence):
            needed += min(other.remaining, _HEADROOM) * other.rows_per_token
        return needed <= self._limits.cells

    def _start(self, sequence: Sequence) -> None:
        request, resumed = sequence.request, sequence.status is Status.PREEMPTED
        sequence.admitted_at = sequence.admitted_at or time.perf_counter()
        siblings = [
            b.slot for other in self.running if other.request is request for b in other.branches
        ]
        for branch in sequence.branches:
            branch.slot = self._prefix_cache.acquire(
                branch.tokens,
                request.cache_salt,
                reuse=request.cache_prompt or resumed,
                siblings=siblings,
            )
            branch.num_computed_tokens = len(self._kv_cache.tokens[branch.slot])
        sequence.status = Status.RUNNING
        self.running.append(sequence)
        if resumed:
            return
        sequence.cached_tokens = sequence.num_computed_tokens
        if not self._kv_cache.capabilities.can_trim:
            # The end of the system prompt, the latest messages, and the prompt itself for a retry.
            ends = [end for end in request.boundaries if 0 < end < sequence.prompt_length]
            positions = {*ends[:1], *ends[-2:], sequence.prompt_length - 1} - {0}
            sequence.checkpoint_positions = tuple(sorted(positions))
        for drafter in sequence.draft_state.drafters:
            drafter.begin(sequence)

    def _fill(self) -> SchedulerOutput:
        """Sequences that are decoding go first, and prompts share the rows that are left."""
        sampling: list[ScheduledSequence] = []
        chunks: list[PrefillChunk] = []
        spare_rows = self._limits.batch_rows
        # Each sequence that is still to come must find a row for each of its branches.
        reserved = sum(sequence.rows_per_token for sequence in self.running if sequence.generated)
        prefill_rows = self._shared_chunk_rows() if reserved else spare_rows
        for sequence in sorted(self.running, key=lambda sequence: not sequence.generated):
            own = sequence.rows_per_token if sequence.generated else 0
            reserved -= own
            rows = min(spare_rows - reserved, prefill_rows + own)
            if entries := _last_entries(sequence, rows):
                sampling.append(ScheduledSequence(sequence, entries, sequence.generated > 0))
            else:
                entries = _chunk_entries(sequence, rows)
                chunks += [PrefillChunk(sequence, entry) for entry in entries]
            taken = sum(len(entry.tokens) for entry in entries)
            spare_rows -= taken
            prefill_rows -= max(0, taken - own)
        return SchedulerOutput(sampling, chunks, spare_rows)

    def _shared_chunk_rows(self) -> int:
        row_seconds = max(self._curve.row_seconds(), 1e-6)
        return max(_LEAST_SHARED_CHUNK, int(_SHARED_CHUNK_SECONDS / row_seconds))


def _next_stop(branch: Branch) -> int:
    """How far the branch may go in one pass."""
    start = branch.num_computed_tokens
    return next((at for at in branch.checkpoint_positions if at > start), len(branch.tokens))


def _last_entries(sequence: Sequence, rows: int) -> tuple[BatchEntry, ...]:
    """All that is left of each branch, if that can go into one pass of this many rows."""
    entries = []
    for branch in sequence.branches:
        start = branch.num_computed_tokens
        rows -= len(branch.tokens) - start
        if rows < 0 or _next_stop(branch) < len(branch.tokens):
            return ()
        entries.append(BatchEntry(branch.slot, start, branch.tokens[start:], outputs=True))
    return tuple(entries)


def _chunk_entries(sequence: Sequence, rows: int) -> tuple[BatchEntry, ...]:
    entries = []
    for branch in sequence.branches:
        start = branch.num_computed_tokens
        # The last token stays back until every branch's can go into the same pass.
        end = min(_next_stop(branch), len(branch.tokens) - 1, start + rows)
        if end > start:
            entries.append(BatchEntry(branch.slot, start, branch.tokens[start:end]))
            rows -= end - start
    return tuple(entries)
