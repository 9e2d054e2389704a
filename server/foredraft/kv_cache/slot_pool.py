"""Which slots are free, running or idle, and the saving of those that must make way."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.prefix_store import PrefixStore
from foredraft.kv_cache.tokens import before_image

# A conversation that has been continued outlasts this many one-off requests in the pool.
_CONVERSATION_CREDIT = 64
_SHORTEST_SAVED = 32


@dataclass(frozen=True)
class CacheSalt:
    """Whose tokens a slot holds. Only requests with the same salt may use them."""

    value: str
    # For one request alone: never on the disk, and saved only if that request is preempted.
    private: bool = False


@dataclass(eq=False)
class CachedSequence:
    """What a request computed, in a slot while it runs and for a while after."""

    slot: int
    salt: CacheSalt
    prompt_length: int
    continued: bool = False
    running: bool = True
    last_used: int = 0
    preempted: bool = False
    # Whether the store has all that it could take of the slot.
    saved: bool = False
    # The position whose checkpoint matters most.
    keep: int | None = None
    # Computed by idle prefill, and not yet asked for. It is never stored.
    speculative: bool = False

    @property
    def is_storable(self) -> bool:
        return not self.speculative and (self.preempted or not self.salt.private)

    @property
    def priority(self) -> tuple[bool, int]:
        wanted = not self.salt.private or self.preempted
        return wanted, self.last_used + _CONVERSATION_CREDIT * self.continued


class SlotPool:
    def __init__(self, kv_cache: KvCache, store: PrefixStore) -> None:
        self._kv_cache = kv_cache
        self._store = store
        self.sequences: dict[int, CachedSequence] = {}
        self._free = list(range(kv_cache.limits.slots))
        self._clock = count()

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free)

    @property
    def running_slots(self) -> list[int]:
        return [slot for slot, sequence in self.sequences.items() if sequence.running]

    @property
    def idle(self) -> list[CachedSequence]:
        return [sequence for sequence in self.sequences.values() if not sequence.running]

    def take_slot(self) -> int:
        if not self._free:
            self.evict_one()
        return self._free.pop(0)

    def release(self, slot: int, *, keep: bool, preempted: bool) -> None:
        sequence, tokens = self.sequences[slot], self._kv_cache.tokens[slot]
        sequence.running, sequence.preempted = False, preempted
        sequence.last_used = next(self._clock)
        # Idle prefill may pause inside an image, and goes on from there.
        length = len(tokens) if sequence.speculative else before_image(tokens, len(tokens))
        if not keep or not self._kv_cache.rewind(slot, length):
            self._vacate(sequence)
        elif not self._kv_cache.limits.idle_cells_are_free and self.running_slots:
            self._swap_out(sequence)

    def make_room(self, cells: int) -> bool:
        """Moves idle conversations out of the pool until this many cells are free."""
        while self._kv_cache.free_cells < cells:
            if not self.evict_one():
                return False
        return True

    def evict_one(self) -> bool:
        """What idle prefill computed goes before a conversation that would push another out."""
        idle = sorted(self.idle, key=lambda sequence: sequence.priority)
        guess = next((sequence for sequence in idle if sequence.speculative), None)
        if idle:
            self._swap_out(guess if guess and not self._leaves_freely(idle[0]) else idle[0])
        return bool(idle)

    def evict_losslessly(self) -> bool:
        """Nothing that a request has computed leaves the cache."""
        for sequence in sorted(self.idle, key=lambda each: (each.speculative, each.priority)):
            if self._leaves_freely(sequence):
                self._swap_out(sequence)
                return True
        return False

    def _leaves_freely(self, sequence: CachedSequence) -> bool:
        tokens = self._kv_cache.tokens[sequence.slot]
        if len(tokens) < _SHORTEST_SAVED or not sequence.is_storable:
            return True
        return self._store.has_room_for(
            sequence.slot, self._store.path(tokens, sequence.salt.value)
        )

    def _swap_out(self, sequence: CachedSequence) -> None:
        self.save(sequence)
        self._vacate(sequence)

    def _vacate(self, sequence: CachedSequence) -> None:
        self._kv_cache.rewind(sequence.slot, 0)
        del self.sequences[sequence.slot]
        self._free.append(sequence.slot)

    @property
    def scratch(self) -> int | None:
        """An empty sequence id, through which part of a slot can be read."""
        limits = self._kv_cache.limits
        return limits.slots if limits.spare_branches else next(iter(self._free), None)

    def save(self, sequence: CachedSequence) -> None:
        for _ in self.saving(sequence, for_disk=False, with_heads=True):
            pass

    def saving(
        self, sequence: CachedSequence, *, for_disk: bool, with_heads: bool
    ) -> Iterator[None]:
        """Stores an idle slot. `for_disk`, it pauses after each piece so that it can be written."""
        tokens, salt = self._kv_cache.tokens[sequence.slot], sequence.salt
        if len(tokens) >= _SHORTEST_SAVED and sequence.is_storable:
            store, slot, private = self._store, sequence.slot, salt.private
            write = for_disk and not private
            path, before = store.path(tokens, salt.value), 0
            while True:
                length = store.add_cells(
                    slot, path, self.scratch, private=private, in_pieces=for_disk
                )
                if not for_disk or length in (len(tokens), before):
                    break
                store.use(path, protect=sequence.continued, write=write)
                before = length
                yield
            if length == len(tokens):
                if not self._kv_cache.capabilities.can_trim:
                    keep = sequence.keep
                    store.add_checkpoint(slot, path, marked=False, keep=keep, private=private)
                store.add_whole(slot, path, private=private, with_heads=with_heads)
            store.use(path, protect=sequence.continued, write=write, ends=True)
        sequence.saved = True
