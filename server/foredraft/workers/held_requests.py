"""What waits for a model to be ready, and how a request passes to the model's process."""

import asyncio
import dataclasses

from foredraft.contracts.errors import ForedraftError, ModelLoadError, OverloadedError
from foredraft.workers.generation import Generation
from foredraft.workers.open_model import OpenModel
from foredraft.workers.process.client import ModelProcess


class HeldRequests:
    def __init__(self) -> None:
        # Each with the model that it was tokenized for.
        self.generations: dict[Generation, OpenModel] = {}
        # Of those who asked only for the load.
        self.loads: list[asyncio.Future[None]] = []

    def __bool__(self) -> bool:
        return bool(self.generations or self.loads)

    def release(self, process: ModelProcess, model: OpenModel) -> None:
        generations, loads = self._take()
        for generation, tokenized_for in generations.items():
            if tokenized_for.files[0] == model.files[0]:
                _submit(generation, process, model)
            else:
                changed = f"The file of model '{model.name}' changed meanwhile."
                generation.fail(OverloadedError(f"{changed} Send the request again."))
        for load in loads:
            load.set_result(None)

    def fail(self, error: ForedraftError) -> None:
        generations, loads = self._take()
        for generation in generations:
            generation.fail(error)
        for load in loads:
            load.set_exception(ModelLoadError(str(error)))

    def _take(self) -> tuple[dict[Generation, OpenModel], list[asyncio.Future[None]]]:
        taken = self.generations, [load for load in self.loads if not load.done()]
        self.generations, self.loads = {}, []
        return taken


def _submit(generation: Generation, process: ModelProcess, model: OpenModel) -> None:
    """The process knows only the draft bounds that it was loaded with."""
    in_force = model.recipe.speculative_config
    loaded = process.spec.recipe.speculative_config
    if generation.request.speculation is None and in_force != loaded:
        generation.request = dataclasses.replace(generation.request, speculation=in_force)
    process.submit(generation)
