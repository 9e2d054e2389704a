"""Which slots are free, running or idle, and the saving of those that must make way."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from foredraft.kv_cache.cache import KvCache
from foredraft.kv_cache.image_cells import before_image
from foredraft.kv_cache.prefix_store import PrefixStore

# A conversation that has been continued outlasts this many one-off requests in the pool.
_CONVERSATION_CREDIT = 64
_SHORTEST_SAVED = 32


@dataclass(frozen=True)
class Owner:
    """Whose tokens a slot holds. Only the same owner may use them."""

    salt: str
    # For one request alone: never on the disk, and saved only if that request is preempted.
    private: bool = False


@dataclass(eq=False)
class Resident:
    """What a request computed, in a slot while it runs and for a while after."""

    slot: int
    owner: Owner
    prompt_length: int
    continued: bool = False
    running: bool = True
    last_used: int = 0
    preempted: bool = False
    # Whether the store has all that it could take of the slot.
    saved: bool = False
    # The position whose checkpoint matters most.
    keep: int | None = None

    @property
    def priority(self) -> tuple[bool, int]:
        wanted = not self.owner.private or self.preempted
        return wanted, self.last_used + _CONVERSATION_CREDIT * self.continued


class SlotPool:
    def __init__(self, kv_cache: KvCache, store: PrefixStore) -> None:
        self._kv_cache = kv_cache
        self._store = store
        self.residents: dict[int, Resident] = {}
        self._free = list(range(kv_cache.limits.slots))
        self._clock = count()

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free)

    @property
    def running_slots(self) -> list[int]:
        return [slot for slot, resident in self.residents.items() if resident.running]

    @property
    def idle(self) -> list[Resident]:
        return [resident for resident in self.residents.values() if not resident.running]

    def take_slot(self) -> int:
        if not self._free:
            self.evict_one()
        return self._free.pop(0)

    def release(self, slot: int, *, keep: bool, preempted: bool) -> None:
        resident, tokens = self.residents[slot], self._kv_cache.tokens[slot]
        resident.running, resident.preempted = False, preempted
        resident.last_used = next(self._clock)
        if not keep or not self._kv_cache.rewind(slot, before_image(tokens, len(tokens))):
            self._vacate(resident)
        elif not self._kv_cache.limits.idle_cells_are_free and self.running_slots:
            self._swap_out(resident)

    def make_room(self, cells: int) -> bool:
        """Moves idle conversations out of the pool until this many cells are free."""
        while self._kv_cache.free_cells < cells:
            if not self.evict_one():
                return False
        return True

    def evict_one(self) -> bool:
        if idle := self.idle:
            self._swap_out(min(idle, key=lambda resident: resident.priority))
        return bool(idle)

    def _swap_out(self, resident: Resident) -> None:
        self.save(resident)
        self._vacate(resident)

    def _vacate(self, resident: Resident) -> None:
        self._kv_cache.rewind(resident.slot, 0)
        del self.residents[resident.slot]
        self._free.append(resident.slot)

    @property
    def scratch(self) -> int | None:
        """An empty sequence id, through which part of a slot can be read."""
        limits = self._kv_cache.limits
        return limits.slots if limits.spare_branches else next(iter(self._free), None)

    def save(self, resident: Resident) -> None:
        for _ in self.saving(resident, for_disk=False, with_heads=True):
            pass

    def saving(self, resident: Resident, *, for_disk: bool, with_heads: bool) -> Iterator[None]:
        """Stores an idle slot. `for_disk`, it pauses after each piece so that it can be written."""
        tokens, owner = self._kv_cache.tokens[resident.slot], resident.owner
        if len(tokens) >= _SHORTEST_SAVED and (resident.preempted or not owner.private):
            store, slot, private = self._store, resident.slot, owner.private
            path, before = store.path(tokens, owner.salt), 0
            while True:
                length = store.add_cells(
                    slot, path, self.scratch, private=private, in_pieces=for_disk
                )
                if not for_disk or length in (len(tokens), before):
                    break
                store.use(path, protect=resident.continued, write=True)
                before = length
                yield
            if length == len(tokens):
                if not self._kv_cache.capabilities.can_trim:
                    keep = resident.keep
                    store.add_checkpoint(slot, path, marked=False, keep=keep, private=private)
                store.add_whole(slot, path, private=private, with_heads=with_heads)
            store.use(path, protect=resident.continued, write=for_disk, ends=True)
        resident.saved = True
