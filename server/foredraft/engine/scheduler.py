"""Decides which sequences run, and which of their tokens go into the next pass."""

import time
from collections import deque
from dataclasses import dataclass, field

from foredraft.contracts.runner import Span
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.sequence import Lane, Sequence
from foredraft.speculation.kv_memory import KvMemory
from foredraft.speculation.saved_state import common_prefix

# Cells that each running sequence must have to grow into before another is let in.
_HEADROOM = 64
# A prompt waits for another's prefill if that will save it this many tokens.
_WORTH_WAITING_FOR = 32


@dataclass
class Work:
    """A pass before any guesses are added."""

    # Sequences that draw a token from it, with a span for each lane.
    drawing: list[tuple[Sequence, list[Span]]] = field(default_factory=list)
    # Parts of prompts that end before the last token.
    chunks: list[tuple[Sequence, Span]] = field(default_factory=list)
    # The rows that are left for guesses.
    spare_rows: int = 0


class Scheduler:
    def __init__(self, memory: KvMemory, cache: PrefixCache, parallel: int) -> None:
        self.waiting: deque[Sequence] = deque()
        # Oldest first.
        self.running: list[Sequence] = []
        self._memory = memory
        self._cache = cache
        self._parallel = parallel

    def schedule(self, shared_chunk_rows: int) -> Work:
        """`shared_chunk_rows` bounds prefill while other sequences are waiting for tokens."""
        self._admit()
        while True:
            work = self._fill(shared_chunk_rows)
            rows = self._memory.limits.batch_rows - work.spare_rows
            if self._cache.make_room(rows):
                break
            # The pool is full: the youngest sequence goes back to the head of the queue.
            self.waiting.appendleft(self.running[-1])
            self.retire(self.running[-1], preempted=True)
        outputs = sum(len(spans) for _, spans in work.drawing)
        spare = min(work.spare_rows, self._memory.limits.output_rows - outputs)
        self._cache.make_room(rows + spare)
        work.spare_rows = min(spare, self._memory.free_cells - rows)
        return work

    def retire(self, sequence: Sequence, *, keep: bool = True, preempted: bool = False) -> None:
        """Takes the sequence out. With `keep`, what it computed stays cached."""
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        for lane in sequence.lanes:
            self._cache.release(lane.slot, keep=keep, must_park=preempted)
            lane.slot = -1
        if preempted:
            sequence.session.slot = -1

    def _pending(self, lane: Lane) -> int:
        return len(lane.tokens) - len(self._memory.tokens[lane.slot])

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
            if other.generated or other.request.scope != request.scope:
                continue
            if other.request is request:
                return True
            if request.cache_prompt and self._memory.limits.rollback == "truncate":
                common = common_prefix(other.tokens, sequence.tokens)
                if common - self._cache.known(sequence.tokens, request.scope) > _WORTH_WAITING_FOR:
                    return True
        return False

    def _fits(self, sequence: Sequence) -> bool:
        if not self.running:
            return True
        memory = self._memory
        lanes = [lane for other in self.running for lane in other.lanes]
        if len(lanes) + len(sequence.lanes) > memory.limits.slots:
            return False
        needed = memory.used_cells([lane.slot for lane in lanes])
        needed += sum(self._pending(lane) for lane in lanes)
        needed += sum(len(lane.tokens) for lane in sequence.lanes)
        if memory.limits.rollback == "truncate":
            # Cells that it will share with a running sequence are already counted.
            request = sequence.request
            needed -= max(
                common_prefix(memory.tokens[other.lanes[0].slot], sequence.tokens)
                if other.request is request
                or (request.cache_prompt and other.request.scope == request.scope)
                else 0
                for other in self.running
            )
        for other in (*self.running, sequence):
            needed += min(other.remaining, _HEADROOM) * len(other.lanes)
        return needed <= memory.limits.cells

    def _start(self, sequence: Sequence) -> None:
        request = sequence.request
        resumed = sequence.admitted_at is not None
        sequence.admitted_at = sequence.admitted_at or time.perf_counter()
        siblings = [
            lane.slot for other in self.running if other.request is request for lane in other.lanes
        ]
        for lane in sequence.lanes:
            reuse = request.cache_prompt or resumed
            lane.slot = self._cache.acquire(
                lane.tokens, request.scope, reuse=reuse, siblings=siblings
            )
        self.running.append(sequence)
        sequence.session.slot = sequence.lanes[0].slot
        if resumed:
            return
        main = sequence.lanes[0]
        sequence.cached_tokens = len(self._memory.tokens[main.slot])
        if self._memory.limits.rollback != "truncate":
            # The end of the system prompt, the latest messages, and the prompt itself for a retry.
            ends = [end for end in request.boundaries if 0 < end < main.prompt_length]
            main.stops = tuple(sorted({*ends[:1], *ends[-2:], main.prompt_length - 1} - {0}))
        for drafter in sequence.session.drafters:
            drafter.begin(sequence.session)

    def _fill(self, shared_chunk_rows: int) -> Work:
        """Sequences that are decoding go first, and prompts share the rows that are left."""
        work = Work(spare_rows=self._memory.limits.batch_rows)
        by_need = sorted(self.running, key=lambda sequence: not sequence.generated)
        # Each sequence that is still to come must find a row for each of its lanes.
        reserved = sum(len(sequence.lanes) for sequence in by_need if sequence.generated)
        prefill_rows = shared_chunk_rows if reserved else work.spare_rows
        for sequence in by_need:
            lanes = sequence.lanes
            own = len(lanes) if sequence.generated else 0
            reserved -= own
            rows = min(work.spare_rows - reserved, prefill_rows + own)
            taken = self._add(work, sequence, rows)
            work.spare_rows -= taken
            prefill_rows -= max(0, taken - own)
        return work

    def _add(self, work: Work, sequence: Sequence, rows: int) -> int:
        """Adds as much of the sequence as fits in `rows`, and returns how many rows that took."""
        starts = [len(self._memory.tokens[lane.slot]) for lane in sequence.lanes]
        ends = [
            next((stop for stop in lane.stops if stop > start), len(lane.tokens))
            for lane, start in zip(sequence.lanes, starts, strict=True)
        ]
        if sum(ends) - sum(starts) <= rows and ends == [
            len(lane.tokens) for lane in sequence.lanes
        ]:
            spans = [
                Span(lane.slot, start, lane.tokens[start:], outputs=True)
                for lane, start in zip(sequence.lanes, starts, strict=True)
            ]
            work.drawing.append((sequence, spans))
            return sum(ends) - sum(starts)
        taken = 0
        for lane, start, end in zip(sequence.lanes, starts, ends, strict=True):
            # The last token stays back until every lane's can go into the same pass.
            end = min(end, len(lane.tokens) - 1, start + rows - taken)
            if end > start:
                work.chunks.append((sequence, Span(lane.slot, start, lane.tokens[start:end])))
                taken += end - start
        return taken
