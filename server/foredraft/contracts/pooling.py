"""Embedding and reranking: models that turn each input into one vector, and generate nothing."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from foredraft.contracts.events import Finished
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.requests import GenerationRequest

PoolingType = Literal["none", "mean", "cls", "last", "rank"]
# In the order of llama.cpp's `llama_pooling_type`, which GGUFs store too.
POOLING_TYPES: tuple[PoolingType, ...] = ("none", "mean", "cls", "last", "rank")

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class PoolingRequest(GenerationRequest):
    """`prompt` holds the inputs end to end, so it is queued, cancelled and counted as any other."""

    input_lengths: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Pooled(Finished):
    """The only event of a `PoolingRequest` that ran to its end."""

    # A row for each input, not normalized; for each token where the pooling is `none`.
    vectors: Vectors


def pooling_of(
    recipe: Recipe, metadata: Mapping[str, Any], tensors: Container[str]
) -> PoolingType | None:
    """None for a model that generates text. `metadata` and `tensors` are its GGUF header's."""
    architecture = metadata.get("general.architecture")
    stored = metadata.get(f"{architecture}.pooling_type")
    causal = metadata.get(f"{architecture}.attention.causal", True)
    asked: PoolingType | None = getattr(recipe.recipe_options, "pooling", None)
    if asked is not None:
        return asked
    if "reranking" in recipe.labels:
        return "rank"
    if stored in range(1, len(POOLING_TYPES)):
        return POOLING_TYPES[int(stored)]
    if not causal and ("cls.weight" in tensors or "cls.output.weight" in tensors):
        return "rank"
    if "embeddings" in recipe.labels:
        return "last" if causal else "mean"
    return "mean" if not causal and "bert" in str(architecture) else None
