"""Keeps stored items within the budgets of host memory and disk, and the index true to both."""

from collections.abc import Sequence

from foredraft.contracts.runner import State
from foredraft.kv_cache.disk import DiskStore
from foredraft.kv_cache.eviction import SegmentedLru
from foredraft.kv_cache.item_file import UnreadableError
from foredraft.kv_cache.prefix_index import Item, Kind, PrefixIndex

# What Python takes to hold an item, beside its tokens and states.
_OVERHEAD_BYTES = 600


class Tiers:
    def __init__(self, host_budget: int, disk: DiskStore | None) -> None:
        self.index = PrefixIndex()
        self.host: SegmentedLru[Item] = SegmentedLru(host_budget)
        self.disk = disk
        # Those that belong on the disk and are not there yet, the oldest first.
        self._unwritten: dict[Item, None] = {}
        # The last block of each conversation.
        self.ends: set[Item] = set()
        if disk:
            self._adopt(disk.scan())

    def _adopt(self, items: list[Item]) -> None:
        blocks = {item.key: item for item in items if item.kind is Kind.CELLS}
        parents = {block.parent for block in blocks.values()}
        self.ends = {block for key, block in blocks.items() if key not in parents}
        for item in items:
            self.index.add(item)
        for item in items:
            if item.kind is Kind.WHOLE:
                block = self.index.get(Kind.CELLS, item.parent, item.tokens)
                block = block or blocks.get(item.parent)
                while block:
                    block.whole, block = item, blocks.get(block.parent)

    def add(self, item: Item) -> None:
        """Call `use` when done."""
        # The blocks after a lost one are still there, though nothing led to them.
        if orphan := self.index.get(item.kind, item.parent, item.tokens):
            self.remove(orphan)
        self.index.add(item)
        self.host.add(item, item.size + len(item.tokens) + _OVERHEAD_BYTES)
        if self.disk and not item.private:
            self._unwritten[item] = None

    def remove(self, item: Item) -> None:
        if not item.stored:
            return
        if self.disk and item.on_disk:
            self.disk.remove(item)
        self.host.discard(item)
        self._drop_states(item)

    def _drop_states(self, item: Item) -> None:
        item.states = None
        self._unwritten.pop(item, None)
        self._forget_if_gone(item)

    def _forget_if_gone(self, item: Item) -> None:
        if not item.stored:
            self.index.remove(item)
            self.ends.discard(item)

    def states(self, item: Item) -> tuple[State, ...]:
        """Any thread may call it. Raises `UnreadableError`."""
        if (states := item.states) is not None:
            return states
        if self.disk is None:
            raise UnreadableError("it has been evicted")
        return self.disk.read(item)

    def use(self, items: Sequence[Item], *, protect: bool, write: bool = False) -> None:
        """Makes one conversation's items the latest, and then keeps to the budgets.

        Its end counts as older than its start, since no part is of use without those before it.
        """
        order = sorted(items, key=lambda item: (-item.length, -item.kind))
        for item in order:
            self.host.touch(item, protect=protect)
        if self.disk:
            self.disk.touch(order, protect=protect)
        if self.disk and write:
            # The user, or the budget, may have deleted files of what memory still holds.
            for item in reversed(order):
                if item.states is not None and not item.on_disk and not item.private:
                    self._unwritten[item] = None
            self.disk.stamp()
            self._queue_writes()
        self._trim_host()

    def _trim_host(self) -> None:
        for item in self.host.evict():
            # Writing waits for a pause, unless waiting would lose something.
            if item in self._unwritten:
                self._queue_writes()
            self._drop_states(item)

    def forget_lost_files(self, *, wait: bool = False) -> None:
        for item in self.disk.lost(wait=wait) if self.disk else ():
            self._forget_if_gone(item)

    def _queue_writes(self, *, wait: bool = False) -> None:
        if self.disk is None:
            return
        self.forget_lost_files(wait=wait)
        while self._unwritten and self.disk.has_room:
            item = next(iter(self._unwritten))
            del self._unwritten[item]
            self.disk.write(item, item.states or ())

    def write_some(self, *, wait: bool = False) -> bool:
        """Keeps the writer supplied. Returns whether it has work left."""
        self._queue_writes(wait=wait)
        return bool(self._unwritten or (self.disk and self.disk.writing))
