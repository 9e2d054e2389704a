"""The little that the engine needs from a model. A scripted one can stand in for llama.cpp."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
# [rows, width]: what a model's layers, or an image's encoder, made of each token.
Features = NDArray[np.float32]
State = NDArray[np.uint8]
# [cells, cell_bytes], in the order of their positions.
Cells = NDArray[np.uint8]

# How a model forgets its latest tokens:
#   truncate  attention: any tail can be removed.
#   window    sliding window: a tail can be removed while the window before it is still held.
#   snapshot  recurrent state with a snapshot per token, for entries of up to `snapshot_rows`.
#   restore   recurrent state: restore a saved state, and compute the accepted tokens again.
Rollback = Literal["truncate", "window", "snapshot", "restore"]

# The parent of a draft token that follows the last committed token.
ROOT = -1


def spread(logits: Logits, tokens: NDArray[np.int32], size: int) -> Logits:
    """A whole row for each row of top candidates, in which only those tokens are possible."""
    rows = np.full((*logits.shape[:-1], size), -np.inf, np.float32)
    np.put_along_axis(rows, tokens, logits, axis=-1)
    return rows


@dataclass(frozen=True)
class RunnerLimits:
    cells: int
    slots: int
    batch_rows: int
    output_rows: int
    rollback: Rollback = "truncate"
    snapshot_rows: int = 0
    window: int = 0
    # How many branches beyond each entry's first one a pass can hold.
    spare_branches: int = 0
    # False where attention pays for every occupied cell, whoever holds it.
    idle_cells_are_free: bool = True
    # The rows that go through the model at once. None: a whole batch.
    ubatch_rows: int | None = None
    # After a change of width the device runs one pass directly, captures the second as a graph,
    # and replays that from the third.
    captures_graphs: bool = False
    # How many top candidates a row can return in place of its logits, and for how many rows of
    # one entry. 0: logits only.
    candidates: int = 0
    candidate_rows: int = 0


@dataclass(frozen=True)
class Embeddings:
    """Rows that go into the model in place of an entry's tokens, such as an image's."""

    rows: Features
    # M-RoPE's [sections, rows]. None: one after another.
    positions: NDArray[np.int32] | None = None
    # False: the rows all see one another, and so must fit in one micro-batch.
    causal: bool = True


@dataclass(frozen=True, slots=True)
class BatchEntry:
    """One slot's rows in a pass: committed tokens, then a draft, then padding."""

    slot: int
    # The cells that the slot holds before the pass.
    start: int
    tokens: Sequence[int]
    # Whether output is wanted: for the last committed token, and for every draft token.
    outputs: bool = False
    draft: Sequence[int] = ()
    # For a tree, each draft token's parent among the earlier ones, or ROOT. None for a chain.
    parents: Sequence[int] | None = None
    padding: int = 0
    embeddings: Embeddings | None = None
    # The first row's position, less `start`: an image may take fewer positions than cells.
    position_offset: int = 0
    # Whether output is wanted for the earlier committed tokens too.
    all_outputs: bool = False

    @property
    def position(self) -> int:
        return self.start + self.position_offset

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.draft) + self.padding

    @property
    def output_rows(self) -> int:
        if self.all_outputs:
            return len(self.tokens) + len(self.draft)
        return 1 + len(self.draft) if self.outputs else 0


@dataclass(frozen=True)
class PassOutput:
    """Valid until the next pass."""

    # [output rows, vocabulary], or the logits of `candidates`.
    values: Logits
    # How long the device had the pass.
    seconds: float
    # [output rows, limits.candidates]: the token ids of each row's highest logits, in any order.
    candidates: NDArray[np.int32] | None = None


# The values of a pass's output rows, and the token ids where those are top candidates.
Rows = tuple[Logits, NDArray[np.int32] | None]


@dataclass(frozen=True)
class PendingPass:
    # Does what `submit` has not. That is all of a pass that needs the caller's own thread.
    finish: Callable[[], Rows]
    # When a device began it, if one has.
    started: float | None = None

    def wait(self) -> PassOutput:
        """Raises `ModelFailedError`, after which the entries' slots must be emptied."""
        started = self.started or time.perf_counter()
        values, candidates = self.finish()
        return PassOutput(values, time.perf_counter() - started, candidates)


class Runner(Protocol):
    limits: RunnerLimits
    # Why its logits depend on what else a pass holds, once that is known.
    variance: str | None = None

    @property
    def short_of_cores(self) -> bool:
        """Whether other programs make the next pass run on fewer threads than it could."""
        return False

    def decode(self, entries: Sequence[BatchEntry]) -> Logits:
        """One whole pass: the `values` that `submit` would lead to."""

    def submit(self, entries: Sequence[BatchEntry], *, candidates: bool = False) -> PendingPass:
        """Starts a pass. Call nothing else before its `wait`.

        With `candidates`, the top candidates will do, though logits may still come.
        """
        return PendingPass(lambda: (self.decode(entries), None))

    def keep_branch(self, entry: BatchEntry, accepted: Sequence[int]) -> None:
        """Ends the pass for a tree: the slot keeps the accepted nodes and loses the others."""

    def truncate(self, slot: int, position: int) -> bool:
        """Tries to keep only what lies before `position`. Zero always works.

        After a refusal, the slot must be restored or emptied.
        """

    def share(self, source: int, target: int, position: int, first: int = 0) -> None:
        """Lets the empty `target` use the source's cells from `first` up to `position`.

        Only where rollback truncates can the target go on from them.
        """

    def save(self, slot: int, *, partial: bool) -> State:
        """The slot's state; with `partial`, only the part that `truncate` cannot take back."""

    def restore(self, slot: int, state: State, *, partial: bool) -> bool: ...


class CellLayout(Protocol):
    """How a slot's saved state divides into cells, so that a prefix can be stored apart.

    A whole state is its full-attention cells, and a checkpoint where there is more to it.
    """

    @property
    def cell_bytes(self) -> int: ...

    @property
    def signature(self) -> bytes:
        """The same only where the cells of one fit the other."""

    def split(self, state: State, count: int) -> Cells:
        """The `count` cells of a whole state."""

    def join(self, parts: Iterable[Cells], count: int, checkpoint: State | None) -> State:
        """A whole state from the first `count` cells of the parts. Any thread may call it."""
