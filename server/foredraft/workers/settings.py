"""How the pool runs its models."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # The command line imports this module, and pydantic would slow every command down.
    from foredraft.contracts.recipe import Recipe

DEFAULT_ENGINE_FACTORY = "foredraft.loading.engine:load_engine"
POOLING_ENGINE_FACTORY = "foredraft.pooling.loader:load_pooling_engine"


@dataclass(frozen=True)
class PoolSettings:
    # "module:function", imported in each model's process and called with its `ModelSpec`.
    engine_factory: str = DEFAULT_ENGINE_FACTORY
    # For each task: generating, embedding and reranking.
    max_loaded_models: int = 2
    # Bytes, for all loaded models on all devices. None: what is free.
    memory_budget: int | None = None
    # Requests of one key that one model holds at once, running or waiting.
    max_queue: int = 128
    hang_seconds: float = 300.0
    load_seconds: float = 1800.0
    # The wait before a restart doubles from the first of these to the second.
    first_backoff_seconds: float = 0.5
    longest_backoff_seconds: float = 60.0
    # How long a process that is told to exit may take to write its disk cache.
    flush_seconds: float = 60.0
    # A busy model keeps its slot for this long, or for as long as its load took.
    slice_seconds: float = 5.0

    @property
    def has_own_engine(self) -> bool:
        return self.engine_factory == DEFAULT_ENGINE_FACTORY

    def factory_for(self, recipe: "Recipe") -> str:
        generates = recipe.recipe_options.task == "generate"
        return self.engine_factory if generates else POOLING_ENGINE_FACTORY
