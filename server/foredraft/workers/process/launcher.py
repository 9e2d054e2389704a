"""Opens a model's files, and starts a process on the very ones whose tokenizer the server holds."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakSet

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import ModelLoadError, NotDownloadedError
from foredraft.contracts.recipe import Recipe
from foredraft.workers.open_model import OpenModel, open_model
from foredraft.workers.preflight import check_before_loading
from foredraft.workers.process.client import ChatSupport, ModelProcess
from foredraft.workers.settings import PoolSettings
from foredraft.workers.stats import ModelTotals

# Blocks, and never raises.
Describe = Callable[[OpenModel], ChatSupport]

_TRIES = 3


class Launcher:
    def __init__(self, catalog: Catalog, settings: PoolSettings, describe: Describe | None) -> None:
        # Counting tokens needs no weights, so one vocabulary is kept beside those in use.
        self.last_opened: OpenModel | None = None
        self._catalog = catalog
        self._settings = settings
        self._describe = describe
        self._open_models: WeakSet[OpenModel] = WeakSet()
        self._opening = asyncio.Lock()

    async def open(self, recipe: Recipe) -> OpenModel:
        async with self._opening:
            known = list(filter(None, [self.last_opened, *self._open_models]))
            self.last_opened = await asyncio.to_thread(self._open, recipe, known)
            self._open_models.add(self.last_opened)
            return self.last_opened

    async def refresh(self, model: OpenModel) -> OpenModel:
        """The same settings, with the files that have those names now."""
        if not model.changed_on_disk:
            return model
        try:
            return await self.open(model.given)
        except NotDownloadedError:
            gone = next((file for file in model.files if not file.path.exists()), model.files[0])
            raise ModelLoadError(f"Cannot read {gone.path}: it no longer exists.") from None

    async def check(self, model: OpenModel) -> None:
        """Raises if loading the model is sure to fail."""
        factory = self._settings.factory_for(model.recipe)
        await asyncio.to_thread(check_before_loading, model.spec, factory)

    async def start(
        self, model: OpenModel, totals: ModelTotals, memory_limit: int | None
    ) -> tuple[OpenModel, ModelProcess]:
        for _ in range(_TRIES):
            model = await self.refresh(model)
            spec = replace(model.spec, memory_limit=memory_limit)
            process = ModelProcess(spec, self._settings, totals)
            describing = None
            if self._describe is not None:
                describing = asyncio.get_running_loop().run_in_executor(None, self._describe, model)
            await process.start(describing)
            if not model.changed_on_disk:
                return model, process
            await process.stop()
        raise ModelLoadError(f"The files of model '{model.name}' keep changing while it loads.")

    def _open(self, recipe: Recipe, known: list[OpenModel]) -> OpenModel:
        if spec := self._catalog.locate(recipe):
            return open_model(spec, known, recipe)
        name = recipe.model_name
        raise NotDownloadedError(
            f"Model '{name}' is not downloaded. Run `foredraft pull {name}`, or use /v1/pull."
        )
