"""The server's models. Use it from the event loop alone."""

import asyncio
import time
from collections.abc import Sequence

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import (
    ModelLoadError,
    NotDownloadedError,
    OverloadedError,
    UnknownModelError,
)
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.requests import GenerationRequest
from foredraft.workers.activity import Activity, RequestSummary
from foredraft.workers.generation import Generation, Inbox
from foredraft.workers.opening import OpenModel, open_model
from foredraft.workers.settings import PoolSettings
from foredraft.workers.status import ModelStatus
from foredraft.workers.supervisor import Supervisor

DEFAULT_MODEL = "default"

_ROOM_POLL_SECONDS = 0.1


class ModelPool:
    """`served` holds the recipes named at startup; the first is what `default` means."""

    def __init__(
        self, catalog: Catalog, settings: PoolSettings, served: Sequence[Recipe] = ()
    ) -> None:
        self.activity = Activity()
        self.served = {recipe.model_name: recipe for recipe in served}
        self.max_loaded_models = max(settings.max_loaded_models, len(self.served))
        self._catalog = catalog
        self._settings = settings
        self._supervisors: dict[str, Supervisor] = {}
        # Counting tokens needs no weights, so one vocabulary is kept beside the loaded ones.
        self._last_opened: OpenModel | None = None
        self._opening = asyncio.Lock()
        self._room = asyncio.Lock()
        self._closed = False

    @property
    def default_name(self) -> str | None:
        return next(iter(self.served), None)

    def canonical(self, name: str) -> str:
        return self.default_name or name if name == DEFAULT_MODEL else name

    def status(self, name: str) -> ModelStatus:
        """A model that the pool has never held is `unloaded`."""
        name = self.canonical(name)
        supervisor = self._supervisors.get(name)
        return supervisor.status() if supervisor else ModelStatus(name)

    def statuses(self) -> list[ModelStatus]:
        """Every model that has been loaded, or tried, since the server started."""
        return [supervisor.status() for supervisor in self._supervisors.values()]

    async def recipe(self, name: str) -> Recipe:
        """The settings in force if the model is loaded, and otherwise those saved."""
        name = self.canonical(name)
        if model := self._in_use(name):
            return model.recipe
        return await asyncio.to_thread(self._find, name)

    async def open(self, name: str) -> OpenModel:
        """The model's settings and its tokenizer. It loads and downloads nothing."""
        recipe = await self.recipe(name)
        return self._in_use(recipe.model_name) or await self._open(recipe)

    async def load(self, model: str | Recipe) -> ModelStatus:
        """Waits until the model is ready. One that is already loaded keeps its settings."""
        opened = await (self.open(model) if isinstance(model, str) else self._open(model))
        supervisor = self._supervisor(opened.name)
        await supervisor.load(opened)
        return supervisor.status()

    async def replace(self, recipe: Recipe) -> ModelStatus:
        """Loads the model with these settings, once its running requests have finished.

        New requests wait meanwhile. If the load fails this raises, and the old settings serve them.
        """
        opened = await self._open(recipe)
        supervisor = self._supervisor(opened.name)
        # Left half done, a change would strand the requests that wait for it.
        await asyncio.shield(supervisor.replace(opened))
        return supervisor.status()

    async def unload(self, name: str) -> bool:
        """Lets running requests finish first. False if the model was not loaded."""
        supervisor = self._supervisors.get(self.canonical(name))
        if supervisor is None or supervisor.state == "unloaded":
            return False
        if self._last_opened is not None and self._last_opened.name == supervisor.name:
            self._last_opened = None
        await asyncio.shield(supervisor.unload())
        return True

    def check_queue(self, name: str, arriving: int) -> None:
        supervisor = self._supervisors.get(name)
        if (supervisor.requests if supervisor else 0) + arriving > self._settings.max_queue:
            raise OverloadedError(
                f"The queue of model '{name}' is full: the limit is {self._settings.max_queue} "
                "requests (--max-queue). Try again shortly."
            )

    def generate(
        self, model: OpenModel, request: GenerationRequest, inbox: Inbox, *, streamed: bool
    ) -> Generation:
        """Queues the request, loading the model if need be. Its events arrive in `inbox`."""
        self.check_queue(model.name, 1)
        supervisor = self._supervisor(model.name)
        generation = Generation(model.name, request, inbox, streamed=streamed, on_end=self._record)
        supervisor.submit(model, generation)
        return generation

    async def close(self) -> None:
        self._closed = True
        error = OverloadedError("The server shut down before the answer was whole.")
        await asyncio.gather(*(each.close(error) for each in self._supervisors.values()))

    def _record(self, summary: RequestSummary, gaps: Sequence[float]) -> None:
        self._supervisors[summary.model].last_used = time.time()
        self.activity.record(summary, gaps)

    def _in_use(self, name: str) -> OpenModel | None:
        return self._supervisors[name].model if name in self._supervisors else None

    def _find(self, name: str) -> Recipe:
        try:
            return self._catalog.find(name).recipe
        except UnknownModelError:
            if name in self.served:
                return self.served[name]
            raise

    async def _open(self, recipe: Recipe) -> OpenModel:
        async with self._opening:
            held = [self._last_opened, *(each.model for each in self._supervisors.values())]
            known = [model for model in held if model is not None]
            self._last_opened = await asyncio.to_thread(self._open_files, recipe, known)
            return self._last_opened

    def _open_files(self, recipe: Recipe, known: list[OpenModel]) -> OpenModel:
        spec = self._catalog.locate(recipe)
        if spec is None:
            name = recipe.model_name
            raise NotDownloadedError(
                f"Model '{name}' is not downloaded. Run `foredraft pull {name}`, or use /v1/pull."
            )
        return open_model(spec, known)

    def _supervisor(self, name: str) -> Supervisor:
        if self._closed:
            raise OverloadedError("The server is shutting down.")
        if name not in self._supervisors:
            totals = self.activity.totals_of(name)
            self._supervisors[name] = Supervisor(name, self._settings, totals, self._make_room)
        return self._supervisors[name]

    async def _make_room(self, newcomer: Supervisor) -> None:
        deadline = time.monotonic() + self._settings.load_seconds
        full = f"All {self.max_loaded_models} loaded models (--max-loaded-models) are busy."
        async with self._room:
            while True:
                loaded = [each for each in self._supervisors.values() if each.has_room]
                if len(loaded) < self.max_loaded_models:
                    newcomer.has_room = True
                    return
                if idle := [each for each in loaded if each.idle]:
                    await self.unload(min(idle, key=lambda each: each.last_used).name)
                elif time.monotonic() > deadline:
                    raise ModelLoadError(full)
                else:
                    newcomer.reason = f"{full} Waiting for one of them to become idle."
                    await asyncio.sleep(_ROOM_POLL_SECONDS)
