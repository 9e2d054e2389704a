"""How the pool runs its models."""

from dataclasses import dataclass

DEFAULT_ENGINE_FACTORY = "foredraft.engine.loading:load_engine"

# numpy's BLAS would start a thread for each core, and they would spin against llama.cpp's.
# OMP_NUM_THREADS is left alone, since llama.cpp's own threads may be OpenMP's.
SINGLE_THREADED_BLAS = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


@dataclass(frozen=True)
class PoolSettings:
    # "module:function", imported in each model's process and called with its `ModelSpec`.
    engine_factory: str = DEFAULT_ENGINE_FACTORY
    max_loaded_models: int = 2
    # Requests that one model holds at once, running or waiting.
    max_queue: int = 128
    hang_seconds: float = 300.0
    load_seconds: float = 1800.0
    # The wait before a restart doubles from the first of these to the second.
    first_backoff_seconds: float = 0.5
    longest_backoff_seconds: float = 60.0
