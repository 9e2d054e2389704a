"""Finds what is stored of a prompt, in a time that does not grow with what else is stored.

Tokens are cut into blocks, and a block's key is a hash of all the tokens up to its end. So a prefix
that conversations share has one set of blocks.
"""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from foredraft.contracts.runner import State
from foredraft.kv_cache.tokens import common_prefix

BLOCK = 128
KEY_BYTES = 16
TOKEN_BYTES = 8


class BlockKind(IntEnum):
    # The full-attention cells of a block, or of the start of one.
    CELLS = 0
    # The recurrent state or sliding window at one position.
    CHECKPOINT = 1
    # What cannot be cut into blocks, at a conversation's end: a trained head's cache, and the
    # model's own where its layout is not known.
    WHOLE = 2


def key_of(parent: bytes, kind: int, tokens: bytes) -> bytes:
    return hashlib.blake2b(parent + bytes([kind]) + tokens, digest_size=KEY_BYTES).digest()


def root_key(identity: bytes, salt: str) -> bytes:
    """The key of the empty prefix, from which all of a cache salt's keys are made."""
    return key_of(identity, 0, salt.encode(errors="surrogatepass"))


@dataclass(eq=False, slots=True)
class KvBlock:
    kind: BlockKind
    # The key of the last whole block before it, the tokens since, and all the tokens' number.
    parent: bytes
    tokens: bytes
    length: int
    size: int
    # None where only the disk has them.
    states: tuple[State, ...] | None = None
    on_disk: bool = False
    # It does not reach the disk, unless a conversation that is written passes through it.
    private: bool = False
    # The time that its file has, or is to have.
    used_ns: int = 0
    # A checkpoint at a place where prompts are known to part.
    marked: bool = False
    # For a block of cells: the latest WHOLE block of a conversation that passes through it.
    whole: "KvBlock | None" = None
    key: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.key = key_of(self.parent, self.kind, self.tokens)

    def is_consistent(self) -> bool:
        return len(self.tokens) == ((self.length - 1) % BLOCK + 1) * TOKEN_BYTES and self.length > 0

    @property
    def stored(self) -> bool:
        return self.states is not None or self.on_disk


class BlockHashes:
    """Tokens, hashed block by block from a root key."""

    def __init__(self, root: bytes, tokens: Sequence[int]) -> None:
        self.length = len(tokens)
        self._data = array("q", tokens).tobytes()
        self._keys = [root]
        for end in range(BLOCK, len(tokens) + 1, BLOCK):
            self._keys.append(
                key_of(self._keys[-1], BlockKind.CELLS, self.between(end - BLOCK, end))
            )

    def between(self, start: int, end: int) -> bytes:
        return self._data[start * TOKEN_BYTES : end * TOKEN_BYTES]

    def place(self, length: int) -> tuple[bytes, bytes]:
        """The `parent` and `tokens` of a block that ends at this length."""
        blocks = (length - 1) // BLOCK
        return self._keys[blocks], self.between(blocks * BLOCK, length)


class PrefixIndex:
    def __init__(self) -> None:
        # By kind and parent, then by tokens.
        self._groups: dict[tuple[BlockKind, bytes], dict[bytes, KvBlock]] = {}
        # By parent: its blocks' tokens in order, so that the closest to any others is a neighbour.
        self._sorted: dict[bytes, list[bytes]] = {}

    def get(self, kind: BlockKind, parent: bytes, tokens: bytes) -> KvBlock | None:
        return self._groups.get((kind, parent), {}).get(tokens)

    def add(self, block: KvBlock) -> None:
        self._groups.setdefault((block.kind, block.parent), {})[block.tokens] = block
        if block.kind is BlockKind.CELLS:
            insort(self._sorted.setdefault(block.parent, []), block.tokens)

    def remove(self, block: KvBlock) -> None:
        group = self._groups[block.kind, block.parent]
        del group[block.tokens]
        if block.kind is BlockKind.CELLS:
            siblings = self._sorted[block.parent]
            del siblings[bisect_left(siblings, block.tokens)]
            if not siblings:
                del self._sorted[block.parent]
        if not group:
            del self._groups[block.kind, block.parent]

    def chain(self, path: BlockHashes) -> tuple[list[KvBlock], int]:
        """The blocks that hold the longest stored prefix, and its length. The last may go on
        differently."""
        found: list[KvBlock] = []
        for start in range(0, path.length, BLOCK):
            parent, tokens = path.place(min(start + BLOCK, path.length))
            if block := self.get(BlockKind.CELLS, parent, tokens):
                found.append(block)
                continue
            siblings = self._sorted.get(parent, [])
            at = bisect_left(siblings, tokens)
            near = [
                (common_prefix(tokens, other), other) for other in siblings[max(0, at - 1) : at + 1]
            ]
            common, closest = max(near, default=(0, b""))
            if common >= TOKEN_BYTES:
                found.append(self._groups[BlockKind.CELLS, parent][closest])
            return found, start + common // TOKEN_BYTES
        return found, path.length

    def along(self, kind: BlockKind, path: BlockHashes, length: int) -> Iterator[KvBlock]:
        """The blocks that end on the path within `length`, the latest first."""
        while length > 0:
            parent, tokens = path.place(length)
            if group := self._groups.get((kind, parent)):
                for end in range(len(tokens), 0, -TOKEN_BYTES):
                    if block := group.get(tokens[:end]):
                        yield block
            length -= len(tokens) // TOKEN_BYTES
