"""Tokens, indexed so that earlier occurrences of a suffix are found in constant time."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

# Stands between two texts. No match runs across it.
SEPARATOR = -1

# Hashes have 30 bits, which Python holds in one digit.
_HASH_BITS, _MULTIPLIER = 30, 0x278DDE6D
_MASK = (1 << _HASH_BITS) - 1
# Past this many tokens at once, numpy is quicker than the loop.
_BULK = 48
_SHORT_MATCH = 16
_HISTORY_TOKENS, _HISTORY_SALTS = 120_000, 8


def gram_hashes(tokens: Sequence[int], end: int, sizes: Sequence[int]) -> list[int]:
    """The hash of the n-gram before `end`, for each of the ascending sizes that fits."""
    hashes, value = [], 0
    # Tuples hash at C speed, but numpy could not do the same; a polynomial serves both.
    for size, token in enumerate(tokens[max(0, end - sizes[-1]) : end][::-1], 1):
        value = ((value + token + 2) * _MULTIPLIER) & _MASK
        if size in sizes:
            hashes.append(value)
    return hashes


class Corpus:
    """Hash chains, one for each n-gram size, as in deflate.

    A position is the end of an n-gram, and so the index of the token that followed it. Each token
    takes 4 bytes, and at most 24 more for each size.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(sizes)
        self.tokens = array("i")
        # Positions below this one are in the chains.
        self._indexed = 0
        self._allocate(10)

    def _allocate(self, bits: int) -> None:
        self._shift = _HASH_BITS - bits
        self._capacity = 1 << (bits - 1)
        self._indexed = 0
        # Position 0 ends no n-gram, so it marks the end of a chain.
        self._latest = [np.zeros(1 << bits, np.int32).data for _ in self.sizes]
        self._earlier = [np.zeros(self._capacity, np.int32).data for _ in self.sizes]

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens.extend(tokens)

    def skip_index(self, count: int) -> None:
        """Appended tokens may be left out of the chains if they only repeat what is in them."""
        self._indexed += count

    def update_index(self) -> None:
        end = len(self.tokens)
        if end > self._capacity:
            self._allocate((end + 256).bit_length() + 1)
        if end - self._indexed > _BULK:
            self._index_in_bulk(self._indexed, end)
        else:
            for position in range(self._indexed, end):
                for level, value in enumerate(gram_hashes(self.tokens, position, self.sizes)):
                    latest, bucket = self._latest[level], value >> self._shift
                    self._earlier[level][position] = latest[bucket]
                    latest[bucket] = position
        self._indexed = end

    def _index_in_bulk(self, start: int, end: int) -> None:
        lead = self.sizes[-1]
        window = np.zeros(lead + end - start, np.uint64)
        known = np.array(self.tokens[max(0, start - lead) : end], np.int64) + 2
        window[len(window) - len(known) :] = known
        values = np.zeros(end - start, np.uint64)
        for size in range(1, lead + 1):
            values += window[lead - size : len(window) - size]
            values *= np.uint64(_MULTIPLIER)
            if size in self.sizes and size < end:
                first = max(start, size)
                self._link(self.sizes.index(size), first, values[first - start :] & _MASK)

    def _link(self, level: int, first: int, values: np.ndarray) -> None:
        latest, earlier = np.asarray(self._latest[level]), np.asarray(self._earlier[level])
        # Sorting (bucket, position) as one integer lines each chain up in order.
        pairs = (values >> np.uint64(self._shift)).astype(np.int64) << 32
        pairs = np.sort(pairs | np.arange(first, first + len(values)))
        buckets, positions = pairs >> 32, pairs & 0xFFFFFFFF
        follows = np.append(False, buckets[1:] == buckets[:-1])
        earlier[positions] = np.where(follows, np.roll(positions, 1), latest[buckets])
        last = np.append(~follows[1:], True)
        latest[buckets[last]] = positions[last]

    def occurrences(self, level: int, value: int, most: int) -> list[int]:
        """The latest positions whose n-gram may have this hash. The caller checks them."""
        position, earlier = self._latest[level][value >> self._shift], self._earlier[level]
        positions: list[int] = []
        while position and len(positions) < most:
            positions.append(position)
            position = earlier[position]
        return positions

    def match_length(self, position: int, sequence: list[int]) -> int:
        """How many tokens before `position` equal the end of `sequence`."""
        tokens, end = self.tokens, len(sequence)
        length, most = 0, position if position < end else end
        # Most matches are short. Long ones gallop over slices, which compare at C speed.
        while length < most and tokens[position - length - 1] == sequence[~length]:
            length += 1
            if length == _SHORT_MATCH:
                break
        stride = length if length == _SHORT_MATCH else 0
        while length < most and stride:
            reach = min(length + stride, most)
            before = tokens[position - reach : position - length].tolist()
            if before == sequence[end - reach : end - length]:
                length, stride = reach, stride * 2
            else:
                most, stride = reach - 1, (reach - length) // 2
        return length


class History:
    """Earlier outputs, bounded in memory and kept apart by cache salt."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._corpora: OrderedDict[str, Corpus] = OrderedDict()

    def of(self, salt: str) -> Corpus | None:
        return self._corpora.get(salt)

    def add(self, salt: str, tokens: Sequence[int]) -> None:
        corpus = self._corpora.pop(salt, None) or Corpus(self._sizes)
        corpus.extend([SEPARATOR, *tokens])
        if len(corpus) > _HISTORY_TOKENS:
            # A new corpus, since running requests hold positions in the old one.
            latest = corpus.tokens[-_HISTORY_TOKENS // 2 :]
            corpus = Corpus(self._sizes)
            corpus.extend(latest)
        corpus.update_index()
        self._corpora[salt] = corpus
        if len(self._corpora) > _HISTORY_SALTS:
            self._corpora.popitem(last=False)
