"""Keeps stored blocks within the budgets of host memory and disk, and the index true to both."""

from collections.abc import Sequence

from foredraft.contracts.runner import State
from foredraft.kv_cache.block_file import UnreadableError
from foredraft.kv_cache.disk import DiskStore
from foredraft.kv_cache.eviction import SegmentedLru
from foredraft.kv_cache.prefix_index import BLOCK, TOKEN_BYTES, BlockKind, KvBlock, PrefixIndex

# What Python takes to hold a block, beside its tokens and states.
_OVERHEAD_BYTES = 600


class Tiers:
    def __init__(self, host_budget: int, disk: DiskStore | None) -> None:
        self.index = PrefixIndex()
        self.host: SegmentedLru[KvBlock] = SegmentedLru(host_budget)
        self.disk = disk
        self.identity = disk.identity if disk else b""
        # Those that belong on the disk and are not there yet, the oldest first.
        self._unwritten: dict[KvBlock, None] = {}
        # The last block of each conversation.
        self.ends: set[KvBlock] = set()

    def adopt(self, blocks: list[KvBlock]) -> None:
        """Those that the disk had at the load."""
        by_key = {block.key: block for block in blocks if block.kind is BlockKind.CELLS}
        parents = {block.parent for block in by_key.values()}
        self.ends = {block for key, block in by_key.items() if key not in parents}
        for block in blocks:
            self.index.add(block)
        for block in blocks:
            if block.kind is BlockKind.WHOLE:
                cells = self.index.get(BlockKind.CELLS, block.parent, block.tokens)
                cells = cells or by_key.get(block.parent)
                while cells:
                    cells.whole, cells = block, by_key.get(cells.parent)

    def add(self, block: KvBlock, *, oldest: bool = False) -> None:
        """Call `use` when done, unless `free` has made room."""
        # The blocks after a lost one are still there, though nothing led to them.
        if orphan := self.index.get(block.kind, block.parent, block.tokens):
            self.remove(orphan)
        self.index.add(block)
        self.host.add(block, block.size + len(block.tokens) + _OVERHEAD_BYTES, oldest=oldest)
        if self.disk and not block.private:
            self._unwritten[block] = None

    def free(self, size: int, blocks: int) -> bool:
        """Makes room in host memory if that loses nothing, by dropping what the disk has too."""
        most = self.host.budget - size - blocks * (BLOCK * TOKEN_BYTES + _OVERHEAD_BYTES)
        for block in self.host if self.host.used > most >= 0 else ():
            if block.on_disk and self.host.used > most:
                self.host.discard(block)
                self._drop_states(block)
        return self.host.used <= most

    def remove(self, block: KvBlock) -> None:
        if not block.stored:
            return
        if self.disk and block.on_disk:
            self.disk.remove(block)
        self.host.discard(block)
        self._drop_states(block)

    def _drop_states(self, block: KvBlock) -> None:
        block.states = None
        self._unwritten.pop(block, None)
        self._forget_if_gone(block)

    def _forget_if_gone(self, block: KvBlock) -> None:
        if not block.stored:
            self.index.remove(block)
            self.ends.discard(block)

    def states(self, block: KvBlock) -> tuple[State, ...]:
        """Any thread may call it. Raises `UnreadableError`."""
        if (states := block.states) is not None:
            return states
        if self.disk is None:
            raise UnreadableError("it has been evicted")
        return self.disk.read(block)

    def use(self, blocks: Sequence[KvBlock], *, protect: bool, write: bool = False) -> None:
        """Makes one conversation's blocks the latest, and then keeps to the budgets.

        Its end counts as older than its start, since no part is of use without those before it.
        """
        order = sorted(blocks, key=lambda block: (-block.length, -block.kind))
        for block in order:
            self.host.touch(block, protect=protect)
        if self.disk:
            self.disk.touch(order, protect=protect)
        if self.disk and write:
            # The user, or the budget, may have deleted files of what memory still holds.
            for block in reversed(order):
                if block.states is not None and not block.on_disk:
                    self._unwritten[block] = None
            self.disk.stamp()
            self._queue_writes()
        self._trim_host()

    def limit_host(self, budget: int) -> None:
        self.host.budget = budget
        self._trim_host()

    def _trim_host(self) -> None:
        for block in self.host.evict():
            # Writing waits for a pause, unless waiting would lose something.
            if block in self._unwritten:
                self._queue_writes()
            self._drop_states(block)

    def forget_lost_files(self, *, wait: bool = False) -> None:
        for block in self.disk.lost(wait=wait) if self.disk else ():
            self._forget_if_gone(block)

    def _queue_writes(self, *, wait: bool = False) -> None:
        if self.disk is None:
            return
        self.forget_lost_files(wait=wait)
        while self._unwritten and self.disk.has_room:
            block = next(iter(self._unwritten))
            del self._unwritten[block]
            self.disk.write(block, block.states or ())

    def write_some(self, *, wait: bool = False) -> bool:
        """Keeps the writer supplied. Returns whether it has work left."""
        self._queue_writes(wait=wait)
        return bool(self._unwritten or (self.disk and self.disk.writing))
