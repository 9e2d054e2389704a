"""Embedding and reranking: models that turn each input into one vector, and generate nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.events import Finished
from foredraft.contracts.recipe import Pooling
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import BatchEntry

# In the order of llama.cpp's `llama_pooling_type`, which GGUFs store too.
POOLING_TYPES: tuple[Pooling, ...] = get_args(Pooling)

Vectors = NDArray[np.float32]

# An encoder's buffers grow with the square of its context, so more must be asked for.
_DEFAULT_CONTEXT = 8192


def pooling_context(asked: int | None, trained: int) -> int:
    """The longest input. A position past a table of learned ones would abort llama.cpp."""
    return min(asked or _DEFAULT_CONTEXT, trained or _DEFAULT_CONTEXT)


@dataclass(frozen=True)
class PoolingRequest(GenerationRequest):
    """`prompt` holds the inputs end to end, so it is queued, cancelled and counted as any other."""

    input_lengths: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Pooled(Finished):
    """The only event of a `PoolingRequest` that ran to its end."""

    # A row for each input, not normalized; for each token where the pooling is `none`.
    vectors: Vectors


@dataclass(frozen=True)
class PoolerLimits:
    # The longest input, and the most tokens and inputs in one pass.
    context_size: int
    batch_size: int
    inputs: int


class Pooler(Protocol):
    """A model's forward pass, with pooling in place of the output layer."""

    @property
    def pooling(self) -> Pooling: ...

    @property
    def limits(self) -> PoolerLimits: ...

    def pool(self, entries: Sequence[BatchEntry]) -> Vectors:
        """A row for each entry, or for each token where the pooling is `none`.

        They are valid until the next pass. An entry with a `start` is the only one, and goes
        on from the last pass's.
        """
