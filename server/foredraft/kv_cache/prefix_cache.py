"""Hands out slots, filled with as much of a prompt as has been computed before."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.saved_state import Checkpoint, SavedSlot, common_prefix

# Restoring a token's state takes about this share of computing it.
_RESTORE_COST = 0.05
# A conversation that has been continued outlasts this many one-off requests.
_CONVERSATION_CREDIT = 64
_SHORTEST_SWAPPED = 32


@dataclass(eq=False)
class _Entry:
    """What a request computed: in a slot while it runs and for a while after, then swapped out."""

    salt: str
    prompt_length: int
    worth_swapping: bool
    continued: bool = False
    running: bool = True
    last_used: int = 0
    slot: int = -1
    swapped: SavedSlot | None = None

    @property
    def priority(self) -> int:
        return self.last_used + _CONVERSATION_CREDIT * self.continued


class PrefixCache:
    """Finished conversations stay in the KV pool until their cells or slots are needed, and then
    move to host kv_cache, within `budget_bytes`."""

    def __init__(self, kv_cache: KvCache, budget_bytes: int) -> None:
        self._kv_cache = kv_cache
        self._budget_bytes = budget_bytes
        self._entries: list[_Entry] = []
        self._free_slots = list(range(kv_cache.limits.slots))
        self._clock = count()

    @property
    def idle_conversations(self) -> int:
        return sum(not entry.running for entry in self._entries)

    @property
    def swapped_bytes(self) -> int:
        return sum(entry.swapped.size for entry in self._entries if entry.swapped)

    @property
    def running_slots(self) -> list[int]:
        return [entry.slot for entry in self._entries if entry.running]

    def known(self, tokens: list[int], salt: str) -> int:
        """How many of these tokens `acquire` would find computed."""
        return self._best(tokens, salt, None)[1]

    def acquire(
        self, tokens: list[int], salt: str, *, reuse: bool, siblings: Sequence[int] = ()
    ) -> int:
        """Returns a slot holding a prefix of `tokens`, short of the last one.

        Without `reuse`, only the slots in `siblings` are used.
        """
        source, length, common = self._best(tokens, salt, None if reuse else siblings)
        entry = _Entry(salt, len(tokens), worth_swapping=reuse)
        # Past the end of an earlier prompt, what differs is only that prompt's old answer.
        if source and not source.running and common >= min(source.prompt_length - 8, len(tokens)):
            entry.continued = source.continued or len(tokens) > source.prompt_length > 64
            self._take_over(source, entry)
        elif source:
            self._fork(source, entry, length)
        else:
            entry.slot = self._free_slot()
        self._entries.append(entry)
        self._kv_cache.rewind(entry.slot, common)
        if not self._kv_cache.limits.idle_cells_are_free:
            while self._evict_one():
                pass
        return entry.slot

    def release(self, slot: int, *, keep: bool = True, must_swap: bool = False) -> None:
        entry = next(entry for entry in self._entries if entry.running and entry.slot == slot)
        entry.running, entry.last_used = False, next(self._clock)
        entry.worth_swapping |= must_swap
        if not keep or not self._kv_cache.tokens[slot]:
            self._drop(entry)
        elif not self._kv_cache.limits.idle_cells_are_free and self.running_slots:
            self._swap_out(entry)

    def make_room(self, cells: int) -> bool:
        """Moves idle conversations out of the pool until this many cells are free."""
        while self._kv_cache.free_cells < cells:
            if not self._evict_one():
                return False
        return True

    def _contents(self, entry: _Entry) -> tuple[list[int], Sequence[Checkpoint]]:
        if entry.swapped:
            return entry.swapped.tokens, entry.swapped.checkpoints
        return self._kv_cache.tokens[entry.slot], self._kv_cache.checkpoints[entry.slot]

    def _best(
        self, tokens: list[int], salt: str, only: Sequence[int] | None
    ) -> tuple[_Entry | None, int, int]:
        """The entry that saves the most work, how much of it is usable, and how much matches."""
        kv_cache = self._kv_cache
        room = kv_cache.limits.cells - kv_cache.used_cells(self.running_slots)
        best: tuple[_Entry | None, int, int] = (None, 0, 0)
        most_saved = 0.0
        for entry in self._entries:
            if entry.salt != salt or (only is not None and entry.slot not in only):
                continue
            held, checkpoints = self._contents(entry)
            common = min(common_prefix(held, tokens), len(tokens) - 1)
            length = kv_cache.reachable(len(held), checkpoints, common)
            copied = entry.swapped or not kv_cache.capabilities.can_share
            saved = length - (_RESTORE_COST * len(held) if copied else 0)
            if saved > 0 and saved >= most_saved and not (copied and len(held) > room):
                best, most_saved = (entry, length, common), saved
        return best

    def _take_over(self, source: _Entry, entry: _Entry) -> None:
        self._entries.remove(source)
        if source.swapped:
            self._restore(source.swapped, entry)
        else:
            entry.slot = source.slot

    def _fork(self, source: _Entry, entry: _Entry, length: int) -> None:
        kv_cache = self._kv_cache
        if source.swapped or not kv_cache.capabilities.can_share:
            self._restore(source.swapped or kv_cache.save(source.slot), entry)
            return
        running, source.running = source.running, True
        if self._free_slots or self._evict_one():
            entry.slot = self._free_slots.pop(0)
            kv_cache.share(source.slot, entry.slot, length)
            source.running = running
        else:
            self._take_over(source, entry)

    def _restore(self, saved: SavedSlot, entry: _Entry) -> None:
        entry.slot = self._free_slot()
        if not self._kv_cache.limits.idle_cells_are_free:
            # Attention spans up to the last occupied cell, so clear the way to the first ones.
            self.make_room(self._kv_cache.limits.cells)
        if self.make_room(len(saved.tokens)):
            self._kv_cache.restore(entry.slot, saved)

    def _free_slot(self) -> int:
        if not self._free_slots:
            self._evict_one()
        return self._free_slots.pop(0)

    def _evict_one(self) -> bool:
        idle = [entry for entry in self._entries if not entry.running and not entry.swapped]
        if idle:
            self._swap_out(min(idle, key=lambda entry: entry.priority))
        return bool(idle)

    def _swap_out(self, entry: _Entry) -> None:
        kv_cache = self._kv_cache
        if entry.worth_swapping and len(kv_cache.tokens[entry.slot]) >= _SHORTEST_SWAPPED:
            size = kv_cache.saved_bytes(entry.slot)
            if self._make_swap_room(size, entry.priority):
                entry.swapped = kv_cache.save(entry.slot)
                self._vacate(entry)
                return
        self._drop(entry)

    def _make_swap_room(self, size: int, priority: int) -> bool:
        lesser = [entry for entry in self._entries if entry.swapped and entry.priority < priority]
        spare = self._budget_bytes - self.swapped_bytes
        if size > spare + sum(entry.swapped.size for entry in lesser if entry.swapped):
            return False
        for entry in sorted(lesser, key=lambda entry: entry.priority):
            if self.swapped_bytes + size > self._budget_bytes:
                self._entries.remove(entry)
        return True

    def _drop(self, entry: _Entry) -> None:
        self._vacate(entry)
        self._entries.remove(entry)

    def _vacate(self, entry: _Entry) -> None:
        self._kv_cache.rewind(entry.slot, 0)
        self._free_slots.append(entry.slot)
        entry.slot = -1
