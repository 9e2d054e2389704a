"""Users' own logits processors, found through an entry point group."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.sampling.processors import LogitsProcessor
from foredraft.sampling.rows import Row

GROUP = "foredraft.logits_processors"


@dataclass(frozen=True)
class ProcessorContext:
    """The one argument that an entry point is called with, once for each choice."""

    prompt: tuple[int, ...]
    vocabulary: Vocabulary
    options: Mapping[str, Any]
    # For a processor that needs random numbers: it follows the request's seed and the choice.
    seed: int


def check_processors(config: SamplingConfig) -> None:
    """Raises `ModelLoadError` if a processor that the recipe names cannot be loaded."""
    for processor in config.processors:
        _factory(processor.name)


@cache
def _factory(name: str) -> Callable[[ProcessorContext], LogitsProcessor]:
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise ModelLoadError(
            f"No logits processor is named {name!r}. Installed in the entry point group {GROUP}: "
            f"{', '.join(sorted(installed.names)) or 'none'}."
        )
    try:
        factory: Callable[[ProcessorContext], LogitsProcessor] = installed[name].load()
    except (Exception, SystemExit) as error:
        raise ModelLoadError(f"The logits processor {name!r} failed to load: {error!r}") from error
    if not callable(factory):
        raise ModelLoadError(f"The logits processor {name!r} is not a class or a function.")
    return factory


class Plugin:
    """Turns any fault of a user's processor into an error that names it."""

    def __init__(self, name: str, context: ProcessorContext) -> None:
        self._name = name
        factory = _factory(name)
        with self._blamed():
            # The recipe's options outlive the request, so the processor gets its own copy.
            options = copy.deepcopy(context.options)
            self._processor = factory(
                ProcessorContext(context.prompt, context.vocabulary, options, context.seed)
            )

    def process(self, logits: Row) -> None:
        with self._blamed():
            result = self._processor.process(logits)
            if result is not None and result is not logits:
                if np.shape(result) != logits.shape:
                    raise ValueError(f"it returned shape {np.shape(result)}, not {logits.shape}")
                logits[:] = result
            if not logits.max() > -np.inf:
                raise ValueError("it left NaN in the row, or no token to sample")

    def commit(self, token: int) -> None:
        with self._blamed():
            self._processor.commit(token)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise ModelFailedError(
                f"The logits processor {self._name!r} failed: {type(error).__name__}: {error}"
            ) from error
