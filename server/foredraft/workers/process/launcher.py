"""Opens a model's files, and starts a process on the very ones whose tokenizer the server holds."""

import asyncio
import contextlib
from dataclasses import replace
from weakref import WeakSet

from foredraft.catalog.catalog import Catalog
from foredraft.children.child import Child
from foredraft.children.protocol import Call, ChildError, frame
from foredraft.contracts.errors import ModelLoadError, NotDownloadedError
from foredraft.contracts.recipe import Recipe
from foredraft.workers.open_model import OpenModel, open_model
from foredraft.workers.process.client import ModelProcess
from foredraft.workers.settings import DEFAULT_ENGINE_FACTORY, PoolSettings
from foredraft.workers.stats import ModelTotals

_TRIES = 3


class Launcher:
    def __init__(self, catalog: Catalog, settings: PoolSettings) -> None:
        # The latest two stay open, loaded or not: counting tokens needs no weights, and a model
        # that is swapped back finds its tokenizer and its prompt process ready.
        self.recent: list[OpenModel] = []
        self._spare: Child | None = None
        self._closed = False
        self._catalog = catalog
        self._settings = settings
        self._open_models: WeakSet[OpenModel] = WeakSet()
        self._opening = asyncio.Lock()

    async def open(self, recipe: Recipe) -> OpenModel:
        async with self._opening:
            model = await asyncio.to_thread(self._open, recipe, [*self.recent, *self._open_models])
            self.forget(model.name)
            self.recent = [*self.recent[-1:], model]
            self._open_models.add(model)
            return model

    def forget(self, name: str) -> None:
        self.recent = [model for model in self.recent if model.name != name]

    def warm_up(self) -> None:
        """Has the next model's process import its modules now. They take most of a small load."""
        if self._spare is None and self._settings.has_own_engine and not self._closed:
            with contextlib.suppress(ChildError, OSError):
                self._spare = Child("model")
                call = Call("foredraft.workers.process.loop:warm_up", (DEFAULT_ENGINE_FACTORY,))
                self._spare.socket.sendall(frame(call))

    async def close(self) -> None:
        self._closed = True
        if spare := self._take_spare():
            spare.kill()
            await asyncio.to_thread(spare.close)
        for model in list(self._open_models):
            await asyncio.to_thread(model.prompts.close)

    async def refresh(self, model: OpenModel) -> OpenModel:
        """The same settings, with the files that have those names now."""
        if not model.changed_on_disk:
            return model
        try:
            return await self.open(model.given)
        except NotDownloadedError:
            gone = next((file for file in model.files if not file.path.exists()), model.files[0])
            raise ModelLoadError(f"Cannot read {gone.path}: it no longer exists.") from None

    async def start(
        self, model: OpenModel, totals: ModelTotals, memory_limit: int | None
    ) -> tuple[OpenModel, ModelProcess]:
        loop = asyncio.get_running_loop()
        for _ in range(_TRIES):
            model = await self.refresh(model)
            spec = replace(model.spec, memory_limit=memory_limit)
            process = ModelProcess(spec, self._settings, totals)
            describing = loop.run_in_executor(None, model.prompts.describe, model.task)
            await process.start(self._take_spare(), describing)
            if not model.changed_on_disk:
                return model, process
            await process.stop()
        raise ModelLoadError(f"The files of model '{model.name}' keep changing while it loads.")

    def _take_spare(self) -> Child | None:
        spare, self._spare = self._spare, None
        if spare is None or spare.alive:
            return spare
        spare.close()
        return None

    def _open(self, recipe: Recipe, known: list[OpenModel]) -> OpenModel:
        if spec := self._catalog.locate(recipe):
            return open_model(spec, known, recipe)
        name = recipe.model_name
        raise NotDownloadedError(
            f"Model '{name}' is not downloaded. Run `foredraft pull {name}`, or use /v1/pull."
        )
