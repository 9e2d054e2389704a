"""The little that the engine needs from a model. A scripted one can stand in for llama.cpp."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
State = NDArray[np.uint8]

# How a model forgets its latest tokens:
#   truncate  attention: any tail can be removed.
#   window    sliding window: a tail can be removed while the window before it is still held.
#   snapshot  recurrent state with a snapshot per token, for spans of up to `snapshot_rows`.
#   restore   recurrent state: restore a saved state, and compute the accepted tokens again.
Rollback = Literal["truncate", "window", "snapshot", "restore"]

# The parent of a guess that follows the last certain token.
ROOT = -1


@dataclass(frozen=True)
class RunnerLimits:
    cells: int
    slots: int
    batch_rows: int
    output_rows: int
    rollback: Rollback = "truncate"
    snapshot_rows: int = 0
    window: int = 0
    # How many branches beyond each span's first one a pass can hold.
    spare_branches: int = 0
    # False where attention pays for every occupied cell, whoever holds it.
    idle_cells_are_free: bool = True

    @property
    def recurrent(self) -> bool:
        """Recurrent models also split a batch wherever its spans differ in length."""
        return self.rollback in ("snapshot", "restore")


@dataclass(frozen=True)
class Span:
    """One slot's rows in a pass: certain tokens, then guesses, then padding."""

    slot: int
    start: int
    tokens: Sequence[int]
    # Whether logits are wanted: for the last certain token, and for every guess.
    outputs: bool = False
    guesses: Sequence[int] = ()
    # For a tree, each guess's parent among the earlier guesses, or ROOT. None for a chain.
    parents: Sequence[int] | None = None
    padding: int = 0

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.guesses) + self.padding

    @property
    def output_rows(self) -> int:
        return 1 + len(self.guesses) if self.outputs else 0


class Runner(Protocol):
    @property
    def limits(self) -> RunnerLimits: ...

    def decode(self, spans: Sequence[Span]) -> Logits:
        """One pass. Returns [output rows, vocabulary], valid until the next pass.

        Raises `ModelFailedError`, after which the spans' slots must be emptied.
        """

    def keep_branch(self, span: Span, path: Sequence[int]) -> None:
        """Ends the pass for a tree: the slot keeps the guesses in `path` and loses the others."""

    def truncate(self, slot: int, length: int) -> bool:
        """Tries to keep only the first `length` tokens. Zero always works.

        After a refusal, the slot must be restored or emptied.
        """

    def share(self, source: int, target: int, length: int) -> None:
        """Lets the empty `target` use the source's first cells. Only where rollback truncates."""

    def state_size(self, slot: int) -> int: ...

    def save(self, slot: int, *, partial: bool) -> State:
        """The slot's state; with `partial`, only the part that `truncate` cannot take back."""

    def restore(self, slot: int, state: State, *, partial: bool) -> bool: ...
