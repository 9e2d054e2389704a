"""Hands out slots, filled with as much of a prompt as has been computed before."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from foredraft.contracts.cost_model import CostModel
from foredraft.contracts.events import CacheTier
from foredraft.contracts.runner import CellLayout
from foredraft.kv_cache.cache import KvCache, SavedSlot
from foredraft.kv_cache.disk import DiskStore
from foredraft.kv_cache.history import SAME_CONVERSATION, History
from foredraft.kv_cache.prefix_index import KvBlock
from foredraft.kv_cache.prefix_store import (
    COPY_BYTES_PER_SECOND,
    LostBlockError,
    Match,
    PrefixStore,
)
from foredraft.kv_cache.slot_pool import CachedSequence, CacheSalt, SlotPool
from foredraft.kv_cache.tiers import Tiers
from foredraft.kv_cache.tokens import before_image, common_prefix

# No model computes a token quicker, whatever a noisy timing says.
_LEAST_TOKEN_SECONDS = 2e-5


@dataclass(frozen=True)
class Acquired:
    slot: int
    tier: CacheTier
    # How far the prompt agrees with any cached one, which may be more than the slot holds.
    common: int


@dataclass(frozen=True)
class _Source:
    """Where a prompt's prefix could come from: a slot, or the store."""

    length: int = 0
    seconds_saved: float = 0.0
    common: int = 0
    sequence: CachedSequence | None = None
    checkpoint: KvBlock | None = None
    match: Match | None = None


class PrefixCache:
    """Finished conversations stay in the KV pool until their cells or slots are needed. The store
    takes them then, and whenever the engine is idle if there is a disk."""

    def __init__(
        self,
        kv_cache: KvCache,
        budget_bytes: int,
        cost_model: CostModel,
        layout: CellLayout | None = None,
        disk: DiskStore | None = None,
    ) -> None:
        self._kv_cache = kv_cache
        self._cost_model = cost_model
        self._layout = layout
        self.tiers = Tiers(budget_bytes, disk)
        files = disk.scan() if disk else {}
        self.tiers.adopt(files.get(self.tiers.identity, []))
        self.history = History(self.tiers.identity, files)
        self._store = PrefixStore(kv_cache, self.tiers, layout)
        self._pool = SlotPool(kv_cache, self._store)
        self.make_room = self._pool.make_room
        self._reader = ThreadPoolExecutor(1, "disk cache reader")
        self._reading: tuple[Match, Future[SavedSlot]] | None = None
        self._idle_work: Iterator[None] | None = None

    @property
    def idle_conversations(self) -> int:
        unsaved = sum(not r.saved and r.is_storable and not r.salt.private for r in self._pool.idle)
        return unsaved + len(self.tiers.ends)

    @property
    def swapped_bytes(self) -> int:
        return self.tiers.host.used

    @property
    def bytes_by_tier(self) -> dict[CacheTier, int]:
        """`device` leaves out the states of a recurrent model and the cells of a sliding window."""
        return {
            "device": self._kv_cache.used_cells() * self._store.cell_bytes,
            "host": self.swapped_bytes,
            "disk": self.tiers.disk.used if self.tiers.disk else 0,
        }

    @property
    def warnings(self) -> list[str]:
        disk = self.tiers.disk
        return [disk.warning] if disk and disk.warning else []

    @property
    def running_slots(self) -> list[int]:
        return self._pool.running_slots

    def known(self, tokens: list[int], salt: CacheSalt) -> int:
        """How many of these tokens `acquire` would find computed."""
        return self._best(tokens, salt, len(tokens) - 1)[0].length

    def is_at_hand(self, tokens: list[int], salt: CacheSalt, most: int) -> bool:
        """False while the prefix is being read from the disk, which this starts."""
        if self._reading and not self._reading[1].done():
            return False
        self.tiers.forget_lost_files()
        match = self._best(tokens, salt, most)[0].match if self.tiers.disk else None
        if not match or not match.on_disk_only or (self._reading and self._reading[0] == match):
            return True
        self._reading = match, self._reader.submit(self._store.read, match)
        return False

    def acquire(self, tokens: list[int], salt: CacheSalt, most: int, keep: int | None) -> Acquired:
        """A slot that holds at most `most` of the tokens. `keep` is where the prompt's successors
        are likeliest to part from it."""
        self._idle_work = None
        sequence = CachedSequence(-1, salt, len(tokens), keep=keep)
        while True:
            source, common = self._best(tokens, salt, most)
            try:
                self._fill(sequence, source, tokens)
                break
            except LostBlockError as lost:
                self.tiers.remove(lost.block)
        self._pool.sequences[sequence.slot] = sequence
        if length := len(self._kv_cache.tokens[sequence.slot]):
            self._store.use(self._store.path(tokens[:length], salt.value), protect=True)
        if not self._kv_cache.limits.idle_cells_are_free:
            while self._pool.evict_one():
                pass
        return Acquired(sequence.slot, source.match.tier if source.match else "device", common)

    def acquire_speculative(
        self, tokens: list[int], salt: CacheSalt, least: int
    ) -> CachedSequence | None:
        """A slot with room for all but the last token, beside the conversation that it forks from.

        None if fewer than `least` tokens are left to compute, or if something would be evicted.
        It counts as running until `pause`, as it does after `resume`.
        """
        kv_cache, pool, self._idle_work = self._kv_cache, self._pool, None
        sequence = CachedSequence(-1, salt, 0, speculative=True)
        while sequence.slot < 0:
            source = self._best(tokens, salt, len(tokens) - 1)[0]
            if len(tokens) - source.length <= least:
                return None
            fits = pool.has_free_slot and kv_cache.free_cells >= self._cells_to_fork(source, tokens)
            if fits and (kv_cache.limits.idle_cells_are_free or not pool.idle):
                try:
                    self._fill(sequence, source, tokens)
                except LostBlockError as lost:
                    self.tiers.remove(lost.block)
            elif not pool.evict_losslessly():
                return None
        pool.sequences[sequence.slot], sequence.continued = sequence, True
        return sequence

    def _cells_to_fork(self, source: _Source, tokens: list[int]) -> int:
        """A state that cannot be cut is restored whole before it is taken back."""
        if source.sequence is None:
            whole = source.match.whole if source.match and not self._layout else None
            return max(len(tokens), whole.length if whole else 0)
        if self._kv_cache.capabilities.can_share:
            return len(tokens) - source.length
        return max(len(tokens), len(self._kv_cache.tokens[source.sequence.slot]))

    def holds(self, sequence: CachedSequence) -> bool:
        """False once a request has taken its slot."""
        return self._pool.sequences.get(sequence.slot) is sequence

    def resume(self, sequence: CachedSequence, cells: int) -> bool:
        """Makes room for more of a speculative sequence, if that evicts nothing."""
        sequence.running, self._idle_work = True, None
        while self._kv_cache.free_cells < cells:
            if not self._pool.evict_losslessly():
                return False
        return True

    def pause(self, sequence: CachedSequence, *, keep: bool = True) -> None:
        sequence.prompt_length, sequence.saved = len(self._kv_cache.tokens[sequence.slot]), True
        self._pool.release(sequence.slot, keep=keep, preempted=False)

    def release(self, slot: int, *, keep: bool, preempted: bool) -> None:
        sequence = self._pool.sequences[slot]
        if keep and not (preempted or sequence.salt.private):
            tokens = self._kv_cache.tokens[slot]
            self.history.add(sequence.salt.value, tokens, sequence.prompt_length)
        self._pool.release(slot, keep=keep, preempted=preempted)

    def checkpoint(self, slot: int, *, marked: bool) -> None:
        """Lets later prompts come back to the end of this running slot."""
        sequence = self._pool.sequences[slot]
        salt = sequence.salt
        path = self._store.path(self._kv_cache.tokens[slot], salt.value)
        if sequence.speculative:
            self._store.offer_checkpoint(slot, path)
            return
        self._store.add_checkpoint(
            slot, path, marked=marked, keep=sequence.keep, private=salt.private
        )
        self._store.use(path, protect=sequence.continued)

    def _best(self, tokens: list[int], salt: CacheSalt, most: int) -> tuple[_Source, int]:
        """The source that saves the most time, and the longest agreement with any."""
        kv_cache, path = self._kv_cache, self._store.path(tokens, salt.value)
        room = kv_cache.limits.cells - kv_cache.used_cells(self.running_slots)
        match = self._store.match(path, tokens, most)
        seconds = self._computing(match.length) - self._store.seconds(match)
        cells = match.whole.length if match.whole and not self._layout else match.length
        stored = _Source(match.length, seconds if cells <= room else 0, match.common, match=match)
        sources = [stored]
        for sequence in self._pool.sequences.values():
            if sequence.salt != salt:
                continue
            held = kv_cache.tokens[sequence.slot]
            common = before_image(tokens, min(common_prefix(held, tokens), most))
            length, checkpoint = kv_cache.reachable(sequence.slot, common), None
            if length < common:
                checkpoint = self._store.checkpoint_before(path, common)
                checkpoint = checkpoint if checkpoint and checkpoint.length > length else None
                length = checkpoint.length if checkpoint else length
            seconds = self._computing(length)
            if sequence.running and not kv_cache.capabilities.can_share:
                copied = length * self._store.cell_bytes / COPY_BYTES_PER_SECOND
                seconds = seconds - copied if (length if self._layout else len(held)) <= room else 0
            sources.append(_Source(length, seconds, common, sequence, checkpoint))
        best = max(reversed(sources), key=lambda source: source.seconds_saved)
        if self.tiers.disk and match.on_disk_only and best is not stored:
            self.tiers.disk.note_passed_over()
        return best if best.seconds_saved > 0 else _Source(), max(s.common for s in sources)

    def _computing(self, tokens: int) -> float:
        """Fewer tokens than a batch would have shared their pass with the rest of the prompt."""
        rows = max(tokens, self._kv_cache.limits.batch_rows)
        return tokens * max(self._cost_model.prefill_seconds(rows) / rows, _LEAST_TOKEN_SECONDS)

    def _fill(self, sequence: CachedSequence, source: _Source, tokens: list[int]) -> None:
        """Gives the sequence a slot. Raises `LostBlockError` before it has changed anything."""
        kv_cache, pool, other = self._kv_cache, self._pool, source.sequence
        if source.match:
            reading, self._reading = self._reading, None
            read = reading[1].result() if reading and reading[0] == source.match else None
            self._restore(sequence, read or self._store.read(source.match), tokens[: source.length])
            sequence.continued = source.common > len(tokens) // 2
            return
        if other is None:
            sequence.slot = pool.take_slot()
            return
        checkpoint = self._store.read_checkpoint(source.checkpoint) if source.checkpoint else None
        continues = source.common >= min(other.prompt_length - SAME_CONVERSATION, len(tokens) - 1)
        grown = len(tokens) > other.prompt_length > 64
        if not (other.running or sequence.speculative) and (continues or not self._can_fork(other)):
            if not continues:
                pool.save(other)
            sequence.slot = other.slot
            sequence.continued = other.continued or (continues and grown)
        elif kv_cache.capabilities.can_share:
            sequence.slot = pool.take_slot()
            kv_cache.share(other.slot, sequence.slot, source.length)
        else:
            saved = kv_cache.copy(other.slot, source.length, checkpoint, self._layout, pool.scratch)
            self._restore(sequence, saved, tokens[: source.length])
            return
        kv_cache.rewind(sequence.slot, source.common, checkpoint)

    def _can_fork(self, idle: CachedSequence) -> bool:
        """Whether the idle conversation can stay whole beside a new one that shares its start."""
        if not (self._kv_cache.capabilities.can_share or self._kv_cache.limits.idle_cells_are_free):
            return False
        idle.running = True
        has_slot = self._pool.has_free_slot or self._pool.evict_one()
        idle.running = False
        return has_slot

    def _restore(self, sequence: CachedSequence, saved: SavedSlot, tokens: list[int]) -> None:
        sequence.slot = self._pool.take_slot()
        if not self._kv_cache.limits.idle_cells_are_free:
            # Attention spans up to the last occupied cell, so clear the way to the first ones.
            self.make_room(self._kv_cache.limits.cells)
        if self.make_room(saved.cells):
            self._kv_cache.restore(sequence.slot, saved, tokens)

    @property
    def has_unsaved(self) -> bool:
        return self.tiers.disk is not None and not all(each.saved for each in self._pool.idle)

    def save_some(self) -> bool:
        """One piece of an idle engine's work for the disk. Returns whether more is left."""
        self._reading = None
        if self.tiers.disk is None:
            return False
        if self.tiers.write_some():
            return True
        unsaved = [sequence for sequence in self._pool.idle if not sequence.saved]
        if unsaved and self._idle_work is None:
            self._idle_work = self._pool.saving(unsaved[0], for_disk=True, with_heads=False)
        if self._idle_work and next(self._idle_work, "done"):
            self._idle_work = None
        return bool(unsaved) or self.tiers.write_some()

    def close(self) -> None:
        """Writes all that the disk should have, the most valuable first."""
        if self.tiers.disk is None:
            return
        for sequence in sorted(self._pool.idle, key=lambda r: r.priority, reverse=True):
            for _ in self._pool.saving(sequence, for_disk=True, with_heads=True):
                self._write_all()
            self._write_all()
        self._write_all()
        self.tiers.disk.close()

    def _write_all(self) -> None:
        while self.tiers.write_some(wait=True):
            pass
