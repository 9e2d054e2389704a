"""A slot's state outside the KV pool, and how much of it a new prompt can use."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.contracts.runner import State


@dataclass(frozen=True)
class Checkpoint:
    """The recurrent state or sliding window after `length` tokens."""

    length: int
    state: State


@dataclass(frozen=True)
class SavedSlot:
    tokens: list[int]
    state: State
    checkpoints: tuple[Checkpoint, ...]
    # One for each consumer of the memory that it came from.
    consumer_states: tuple[Sequence[State], ...]

    @property
    def size(self) -> int:
        states = [self.state, *(checkpoint.state for checkpoint in self.checkpoints)]
        states += [state for consumer in self.consumer_states for state in consumer]
        return sum(state.size for state in states)


def common_prefix(first: list[int], second: list[int]) -> int:
    """Bisects on slices, which compare at C speed."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
