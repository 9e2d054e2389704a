"""Moves prefixes between the KV pool and the blocks that host memory and disk hold."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from foredraft.contracts.events import CacheTier
from foredraft.contracts.runner import CellLayout, Cells, State
from foredraft.kv_cache.block_file import UnreadableError
from foredraft.kv_cache.cache import Checkpoint, KvCache, SavedSlot
from foredraft.kv_cache.checkpoints import surplus
from foredraft.kv_cache.prefix_index import BLOCK, BlockHashes, BlockKind, KvBlock, root_key
from foredraft.kv_cache.tiers import Tiers
from foredraft.kv_cache.tokens import before_image

_log = logging.getLogger("foredraft.engine")

# Copying a state into or out of the pool.
COPY_BYTES_PER_SECOND = 4e9
# The share of the larger budget that one conversation's checkpoints may take.
_CHECKPOINT_SHARE = 0.5
# An idle slot is copied out in pieces of this size, so that a new request need not wait for all.
_PIECE_BYTES = 128 << 20


@dataclass(frozen=True)
class Match:
    """What is stored of a prompt."""

    # How many tokens agree, and how many of them can be restored.
    common: int
    length: int = 0
    # The blocks of cells, in order.
    chain: tuple[KvBlock, ...] = ()
    checkpoint: KvBlock | None = None
    whole: KvBlock | None = None

    @property
    def blocks(self) -> list[KvBlock]:
        return [*self.chain, *filter(None, (self.checkpoint, self.whole))]

    @property
    def on_disk_only(self) -> list[KvBlock]:
        return [block for block in self.blocks if block.states is None]

    @property
    def tier(self) -> CacheTier:
        return "disk" if self.on_disk_only else "host"


class LostBlockError(Exception):
    def __init__(self, block: KvBlock) -> None:
        self.block = block


class PrefixStore:
    def __init__(self, kv_cache: KvCache, tiers: Tiers, layout: CellLayout | None) -> None:
        """Without a `layout`, a conversation's state is stored in one piece."""
        self._kv_cache = kv_cache
        self._tiers = tiers
        self._index = tiers.index
        self._layout = layout
        self.cell_bytes = layout.cell_bytes if layout else 0

    def path(self, tokens: Sequence[int], salt: str) -> BlockHashes:
        return BlockHashes(root_key(self._tiers.identity, salt), tokens)

    def match(self, path: BlockHashes, tokens: Sequence[int], most: int) -> Match:
        chain, common = self._index.chain(path)
        common = length = before_image(tokens, min(common, most))
        del chain[-(-common // BLOCK) :]
        whole = chain[-1].whole if chain else None
        whole = whole if whole and whole.stored else None
        if self._layout is None and (whole is None or whole.length > self._kv_cache.limits.cells):
            return Match(common)
        checkpoint = None
        if not self._kv_cache.capabilities.can_trim:
            checkpoint = self.checkpoint_before(path, common)
            length = checkpoint.length if checkpoint else 0
        return Match(common, length, tuple(chain[: -(-length // BLOCK)]), checkpoint, whole)

    def checkpoint_before(self, path: BlockHashes, length: int) -> KvBlock | None:
        return next(self._index.along(BlockKind.CHECKPOINT, path, length), None)

    def seconds(self, match: Match) -> float:
        """What restoring it should take."""
        seconds = sum(block.size for block in match.blocks) / COPY_BYTES_PER_SECOND
        disk = self._tiers.disk
        return seconds + (disk.read_seconds(match.on_disk_only) if disk else 0.0)

    def _states(self, block: KvBlock) -> tuple[State, ...]:
        try:
            return self._tiers.states(block)
        except UnreadableError as error:
            _log.warning("A cached prefix is computed again: %s", error)
            raise LostBlockError(block) from error

    def read_checkpoint(self, block: KvBlock) -> Checkpoint:
        return Checkpoint(block.length, self._states(block)[0])

    def read(self, match: Match) -> SavedSlot:
        """Any thread may call it. Raises `LostBlockError`."""
        started, size = time.perf_counter(), sum(block.size for block in match.on_disk_only)
        checkpoint = self.read_checkpoint(match.checkpoint) if match.checkpoint else None
        whole = self._states(match.whole) if match.whole else ()
        if self._layout:
            partial = checkpoint.state if checkpoint else None
            state = self._layout.join(self._cells(match.chain), match.length, partial)
            saved = SavedSlot(match.length, state, checkpoint, whole)
        else:
            held = match.whole.length if match.whole else 0
            saved = SavedSlot(held, whole[0], checkpoint, whole[1:])
        if self._tiers.disk:
            self._tiers.disk.note_read(size, time.perf_counter() - started)
        return saved

    def _cells(self, chain: Sequence[KvBlock]) -> Iterator[Cells]:
        for block in chain:
            count = (block.length - 1) % BLOCK + 1
            if block.size != count * self.cell_bytes:
                raise LostBlockError(block)
            yield self._states(block)[0].reshape(count, self.cell_bytes)

    def add_checkpoint(
        self, slot: int, path: BlockHashes, *, marked: bool, keep: int | None, private: bool
    ) -> None:
        """At the slot's end, which is the path's. `keep` is the position that matters most."""
        if known := self._index.get(BlockKind.CHECKPOINT, *path.place(path.length)):
            known.marked |= marked
        else:
            state = self._kv_cache.checkpoint(slot).state
            self._add(BlockKind.CHECKPOINT, path, path.length, (state,), private).marked = marked
        checkpoints = list(self._index.along(BlockKind.CHECKPOINT, path, path.length))[::-1]
        budget = int(_CHECKPOINT_SHARE * self._capacity(private))
        for block in surplus(checkpoints, budget, keep):
            self._tiers.remove(block)

    def offer_checkpoint(self, slot: int, path: BlockHashes) -> None:
        """For idle prefill: only in host memory, only where there is room, and the first to go."""
        state, place = self._kv_cache.checkpoint(slot).state, path.place(path.length)
        if not self._index.get(BlockKind.CHECKPOINT, *place) and self._tiers.free(state.size, 1):
            block = KvBlock(BlockKind.CHECKPOINT, *place, path.length, state.size, (state,))
            block.private = True
            self._tiers.add(block, oldest=True)

    def has_room_for(self, slot: int, path: BlockHashes) -> bool:
        """Whether what it lacks of the slot can be stored without evicting anything."""
        kv_cache, place = self._kv_cache, path.place(path.length)
        common = self._index.chain(path)[1]
        cells = path.length - (common - common % BLOCK) if common < path.length else 0
        states: list[State] = []
        if not (kv_cache.capabilities.can_trim or self._index.get(BlockKind.CHECKPOINT, *place)):
            states.append(kv_cache.runner.save(slot, partial=True))
        if not self._index.get(BlockKind.WHOLE, *place):
            states += self._whole_states(slot)
        size = cells * self.cell_bytes + sum(state.size for state in states)
        return not (cells or states) or self._tiers.free(size, cells // BLOCK + 3)

    def _whole_states(self, slot: int) -> tuple[State, ...]:
        kv_cache = self._kv_cache
        own = () if self._layout else (kv_cache.runner.save(slot, partial=False),)
        return (*own, *kv_cache.save_consumers(slot)) if own or kv_cache.consumers else ()

    def _add(
        self,
        kind: BlockKind,
        path: BlockHashes,
        length: int,
        states: tuple[State, ...],
        private: bool,
    ) -> KvBlock:
        block = KvBlock(
            kind, *path.place(length), length, sum(state.size for state in states), states
        )
        block.private = private
        self._tiers.add(block)
        return block

    def _capacity(self, private: bool) -> int:
        disk = self._tiers.disk
        return max(self._tiers.host.budget, disk.budget.capacity if disk and not private else 0)

    def add_cells(
        self, slot: int, path: BlockHashes, scratch: int | None, *, private: bool, in_pieces: bool
    ) -> int:
        """Stores the slot's next blocks, and returns the length that is then stored."""
        common = self._index.chain(path)[1]
        start, end = common - common % BLOCK, path.length
        if self.cell_bytes:
            most = self._capacity(private) // self.cell_bytes
            if in_pieces:
                # Without a scratch slot, each piece takes a copy of the whole state.
                piece = _PIECE_BYTES + (self._tiers.host.budget // 4 if scratch is None else 0)
                most = min(most, start + BLOCK + piece // self.cell_bytes)
            end = end if end <= most else most - most % BLOCK
        if end <= common:
            return common
        cells = self._kv_cache.read_cells(slot, start, end, self._layout, scratch)
        # The start of the first block may be stored, from when the conversation was shorter.
        for shorter in list(self._index.along(BlockKind.CELLS, path, common)):
            if shorter.length > start:
                self._tiers.remove(shorter)
        for first in range(start, end, BLOCK):
            block = cells[first - start : first - start + BLOCK]
            self._add(
                BlockKind.CELLS, path, first + len(block), (block.reshape(-1).copy(),), private
            )
        return end

    def add_whole(self, slot: int, path: BlockHashes, *, private: bool, with_heads: bool) -> None:
        """A head's cache is rewritten whole, so that is left for when the slot is given up."""
        kv_cache, opaque = self._kv_cache, self._layout is None
        if not (opaque or (with_heads and kv_cache.consumers)) or not self._capacity(private):
            return
        whole = self._index.get(BlockKind.WHOLE, *path.place(path.length))
        if whole is None:
            for earlier in list(self._index.along(BlockKind.WHOLE, path, path.length)):
                self._tiers.remove(earlier)
            states = self._whole_states(slot)
            whole = self._add(BlockKind.WHOLE, path, path.length, states, private)
        for block in self._index.chain(path)[0]:
            block.whole = whole

    def use(
        self, path: BlockHashes, *, protect: bool, write: bool = False, ends: bool = False
    ) -> None:
        """Marks all that lies on the path as used. With `ends`, a conversation ends there."""
        chain, common = self._index.chain(path)
        if ends and chain:
            self._tiers.ends.difference_update(chain)
            self._tiers.ends.add(chain[-1])
        whole = [chain[-1].whole] if chain and chain[-1].whole and common == path.length else []
        blocks = [*chain, *self._index.along(BlockKind.CHECKPOINT, path, path.length), *whole]
        self._tiers.use(blocks, protect=protect, write=write)
