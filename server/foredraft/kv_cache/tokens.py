"""Tokens as the cache compares them.

An image's cells are negative ids made from its content, so prefixes with images match like others.
"""

from collections.abc import Sequence
from typing import TypeVar

_Text = TypeVar("_Text", list[int], bytes)
_NO_POSITION, _LAST = 1, 2
_DIGEST_BITS = 60


def common_prefix(first: _Text, second: _Text) -> int:
    """Bisects on slices, which compare at C speed."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def image_cells(digest: int, cells: int, positions: int) -> list[int]:
    """M-RoPE gives an image fewer positions than cells. Here the first cells take them all."""
    base = (digest % (1 << _DIGEST_BITS)) << 2
    flags = [_NO_POSITION * (n >= positions) | _LAST * (n == cells - 1) for n in range(cells)]
    return [~(base | flag) for flag in flags]


def takes_no_position(token: int) -> bool:
    return token < 0 and bool(~token & _NO_POSITION)


def before_image(tokens: Sequence[int], length: int) -> int:
    """`length`, or the start of the image that it cuts through."""
    while _cuts_image(tokens, length):
        length -= 1
    return length


def after_image(tokens: Sequence[int], length: int) -> int:
    while length < len(tokens) and _cuts_image(tokens, length):
        length += 1
    return length


def _cuts_image(tokens: Sequence[int], length: int) -> bool:
    return length > 0 and tokens[length - 1] < 0 and not ~tokens[length - 1] & _LAST
