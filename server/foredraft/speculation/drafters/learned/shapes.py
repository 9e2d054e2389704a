"""What kind of text each token is. The rest of a word follows its start, and little else."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# The first that matches. Bytes beyond ASCII count as letters.
_PATTERNS = {
    "starts a word": rb" [a-z\x80-\xff]",
    "starts with a capital": rb" ?[A-Z]",
    "continues a word": rb"[a-z\x80-\xff]",
    "is a number": rb" ?[0-9]",
    "is white space": rb"\s+\Z",
    "ends a sentence": rb"[.!?:]",
    "is another sign": rb"",
}
SHAPES = tuple(_PATTERNS)
_ANY = re.compile(b"|".join(b"(%s)" % pattern for pattern in _PATTERNS.values()))


def shapes_of(pieces: Sequence[bytes]) -> NDArray[np.uint8]:
    """For each token, its place in `SHAPES`."""
    matches = map(_ANY.match, pieces or [b""])
    return np.array([((match and match.lastindex) or 1) - 1 for match in matches], np.uint8)
