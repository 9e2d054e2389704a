"""Checks a model, and starts a process on the very files whose tokenizer the server holds."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from foredraft.contracts.errors import ForedraftError, ModelLoadError
from foredraft.workers.generation import Generation
from foredraft.workers.open_model import OpenModel
from foredraft.workers.preflight import check_before_loading
from foredraft.workers.process.client import ChatSupport, ModelProcess
from foredraft.workers.settings import PoolSettings
from foredraft.workers.stats import ModelTotals

# Blocks, and never raises.
Describe = Callable[[OpenModel], ChatSupport]

_TRIES = 3


class Starter:
    """Of one model's processes."""

    def __init__(
        self,
        settings: PoolSettings,
        totals: ModelTotals,
        refresh: Callable[[OpenModel], Awaitable[OpenModel]],
        describe: Describe | None,
    ) -> None:
        self._settings = settings
        self._totals = totals
        self._refresh = refresh
        self._describe = describe
        # The files and recipe whose load failed after another model had made way; why; until when.
        self._wasted_eviction: tuple[object, str, float] = (None, "", 0.0)

    async def check(self, model: OpenModel) -> None:
        """Raises if loading the model is sure to fail, or has just cost another its place."""
        attempt, reason, until = self._wasted_eviction
        if attempt == (model.files, model.given) and time.monotonic() < until:
            raise ModelLoadError(reason)
        factory = self._settings.factory_for(model.recipe)
        await asyncio.to_thread(check_before_loading, model.spec, factory)

    def note_wasted_eviction(self, model: OpenModel, error: ForedraftError) -> None:
        until = time.monotonic() + self._settings.longest_backoff_seconds
        self._wasted_eviction = (model.files, model.given), str(error), until

    async def start(
        self, model: OpenModel, on_exit: Callable[[str, list[Generation]], None]
    ) -> tuple[OpenModel, ModelProcess]:
        for _ in range(_TRIES):
            model = await self._refresh(model)
            process = ModelProcess(model.spec, self._settings, self._totals, on_exit)
            describing = None
            if self._describe is not None:
                describing = asyncio.get_running_loop().run_in_executor(None, self._describe, model)
            await process.start(describing)
            if not model.changed_on_disk:
                return model, process
            await process.stop()
        raise ModelLoadError(f"The files of model '{model.name}' keep changing while it loads.")
