"""A slot's state outside the KV pool, and how much of it a new prompt can use."""

from dataclasses import dataclass
from typing import TypeVar

from foredraft.contracts.runner import State

_Text = TypeVar("_Text", list[int], bytes)


@dataclass(frozen=True)
class Checkpoint:
    """The recurrent state or sliding window after `length` tokens."""

    length: int
    state: State


@dataclass(frozen=True)
class SavedSlot:
    # The cells that `state` holds, which may be more than are wanted.
    cells: int
    state: State
    checkpoint: Checkpoint | None
    # What `KvCache.save_consumers` gave, or nothing.
    consumer_states: tuple[State, ...]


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
