"""Those who wait for a model to be ready: requests, and callers of a load."""

import asyncio
from collections.abc import Callable

from foredraft.contracts.errors import ForedraftError, ModelLoadError
from foredraft.workers.generation import Generation
from foredraft.workers.opening import OpenModel


class Waiting:
    def __init__(self) -> None:
        # Each request, with the model that it was tokenized for.
        self.requests: dict[Generation, OpenModel] = {}
        self.loads: list[asyncio.Future[None]] = []

    def __bool__(self) -> bool:
        return bool(self.requests or self.loads)

    def add_request(self, model: OpenModel, generation: Generation) -> None:
        self.requests[generation] = model
        generation.withdraw = self._withdraw

    def add_load(self) -> asyncio.Future[None]:
        self.loads.append(asyncio.get_running_loop().create_future())
        return self.loads[-1]

    def release(self, hand_over: Callable[[OpenModel, Generation], None]) -> None:
        requests, loads = self._take()
        for generation, model in requests.items():
            hand_over(model, generation)
        for load in loads:
            load.set_result(None)

    def fail(self, error: ForedraftError) -> None:
        requests, loads = self._take()
        for generation in requests:
            generation.fail(error)
        for load in loads:
            load.set_exception(ModelLoadError(str(error)))

    def _take(self) -> tuple[dict[Generation, OpenModel], list[asyncio.Future[None]]]:
        requests, loads = self.requests, [load for load in self.loads if not load.done()]
        self.requests, self.loads = {}, []
        return requests, loads

    def _withdraw(self, generation: Generation) -> None:
        del self.requests[generation]
        generation.end_unstarted()
