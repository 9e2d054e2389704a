"""How a slot's saved state divides into cells, so that a prefix can be stored apart."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.runner import State

# [cells, cell_bytes], in the order of their positions.
Cells = NDArray[np.uint8]


class CellLayout(Protocol):
    """A whole state is its full-attention cells, and a checkpoint where there is more to it."""

    @property
    def cell_bytes(self) -> int: ...

    @property
    def signature(self) -> bytes:
        """The same only where the cells of one fit the other."""

    def split(self, state: State, count: int) -> Cells:
        """The `count` cells of a whole state."""

    def join(self, parts: Iterable[Cells], count: int, checkpoint: State | None) -> State:
        """A whole state from the first `count` cells of the parts. Any thread may call it."""
