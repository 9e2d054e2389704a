"""An image's cells among a slot's tokens: negative ids made from its content.

Prefixes with images then match like any others.
"""

from collections.abc import Sequence

_NO_POSITION, _LAST = 1, 2
_DIGEST_BITS = 60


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
