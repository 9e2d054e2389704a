"""The server's models. Use it from the event loop alone."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import (
    ModelFailedError,
    ModelLoadError,
    OverloadedError,
    UnknownModelError,
)
from foredraft.contracts.model import ASSUMED_CONTEXT
from foredraft.contracts.pooling import pooling_context
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.requests import GenerationRequest, IdlePrefillRequest
from foredraft.workers.eviction import ModelSlots
from foredraft.workers.generation import Generation, OutputQueue
from foredraft.workers.identity import FileIdentity
from foredraft.workers.open_model import OpenModel
from foredraft.workers.process.client import ModelProcess
from foredraft.workers.process.launcher import Launcher
from foredraft.workers.process.messages import CountImageTokens
from foredraft.workers.settings import PoolSettings
from foredraft.workers.stats import OPERATOR, Activity, Caller, ModelTotals
from foredraft.workers.status import ModelStatus
from foredraft.workers.supervisor import Supervisor

_log = logging.getLogger("foredraft.pool")

DEFAULT_MODEL = "default"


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
        self._launcher = Launcher(catalog, settings)
        self._supervisors: dict[str, Supervisor] = {}
        self._slots = ModelSlots(self._supervisors.values(), self.max_loaded_models, settings)
        # What was loaded in place of a saved recipe. It outlasts a swap and an idle unload, until
        # the recipe's file is written.
        self._unsaved: dict[str, tuple[FileIdentity | None, Recipe]] = {}
        # The served models that are yet to be loaded, each with its load once begun.
        self._starting: dict[str, asyncio.Task[object] | None] = dict.fromkeys(self.served)
        self._closed = False

    @property
    def memory_budget(self) -> int | None:
        return self._settings.memory_budget

    @property
    def default_name(self) -> str | None:
        return next(iter(self.served), None)

    def canonical(self, name: str) -> str:
        return self.default_name or name if name == DEFAULT_MODEL else name

    def status(self, name: str, caller: Caller = OPERATOR) -> ModelStatus:
        """A model that the pool has never held is `unloaded`."""
        name = self.canonical(name)
        supervisor = self._supervisors.get(name)
        return supervisor.status(caller) if supervisor else ModelStatus(name)

    def statuses(self, caller: Caller = OPERATOR) -> list[ModelStatus]:
        """Every model that has been loaded, or tried, since the server started."""
        return [supervisor.status(caller) for supervisor in self._supervisors.values()]

    def context_size(self, model: OpenModel) -> int:
        """Until the load settles it, this is the most that it can be."""
        if info := self.status(model.name).info:
            return info.context_size
        asked, trained = model.recipe.recipe_options.ctx_size, model.vocabulary.trained_context
        if model.task != "generate":
            return pooling_context(asked, trained)
        return asked or trained or ASSUMED_CONTEXT

    async def recipe(self, name: str, *, any_name: bool = False) -> Recipe:
        """The settings in force if the model is loaded, and otherwise those of its next load.

        With `any_name`, an unknown name means the model whose aliases hold "*".
        """
        name = self.canonical(name)
        if model := self._in_use(name):
            return model.given
        saved, file = await asyncio.to_thread(self._find, name, any_name)
        if model := self._in_use(saved.model_name):
            return model.given
        file_then, loaded = self._unsaved.get(saved.model_name, (file, saved))
        return loaded if file_then == file else saved

    async def open(self, name: str) -> OpenModel:
        """The model's settings and its tokenizer. It downloads nothing.

        A loaded model whose file has been written over is loaded again, as its weights changed.
        """
        recipe = await self.recipe(name, any_name=True)
        if (model := self._in_use(recipe.model_name)) is None:
            return await self._open(recipe)
        if self._supervisors[model.name].state != "ready":
            return await self._launcher.refresh(model)
        if model.overwritten:
            return await self._replace(recipe)
        return model

    def is_starting(self, name: str) -> bool:
        """Whether `load_served` is yet to load it. Unloading or removing it calls that off."""
        return name in self._starting

    async def load_served(self) -> None:
        """Raises if a model fails."""
        # One at a time, since each load measures this machine and fits what memory is left.
        for name in filter(self.is_starting, list(self.served)):
            task = self._starting[name] = asyncio.create_task(self.load(name))
            try:
                await task
            except asyncio.CancelledError:
                if self.is_starting(name):
                    raise
        self._starting.clear()

    async def load(self, model: str | Recipe, caller: Caller = OPERATOR) -> ModelStatus:
        """Waits until the model is ready.

        One that is already loaded keeps its settings, and is reloaded only if its files changed.
        """
        recipe = await self.recipe(model) if isinstance(model, str) else model
        in_use = self._in_use(recipe.model_name)
        if in_use and in_use.changed_on_disk and self.status(in_use.name).state == "ready":
            await self._replace(in_use.given, protect=caller.is_admin)
            return self.status(in_use.name)
        opened = in_use or await self._open(recipe)
        supervisor = self._admit(opened, caller)
        supervisor.protected |= caller.is_admin
        await supervisor.load(opened)
        return supervisor.status()

    async def replace(self, recipe: Recipe) -> ModelStatus:
        """Puts these settings into force, in the running process where `needs_reload` allows.

        Otherwise running requests finish first, and new ones wait. If the load fails this raises,
        and the old settings serve them.
        """
        name = (await self._replace(recipe, protect=True)).name
        with contextlib.suppress(UnknownModelError):
            self._unsaved[name] = (await asyncio.to_thread(self._find, name))[1], recipe
        return self.status(name)

    async def trial(self, recipe: Recipe) -> None:
        """Raises unless the recipe loads beside the loaded models. It changes no status.

        Under a memory budget it is only planned, since a load could pass the budget.
        """
        opened = await self._launcher.open(recipe)
        if self._settings.memory_budget is not None:
            pinned = [each for each in self._slots.holders(but=opened.name) if each.pinned]
            await self._slots.plan(opened, pinned)
            return
        process = ModelProcess(opened.spec, self._settings, ModelTotals())
        await process.start()
        await process.stop()

    async def unload(self, name: str) -> bool:
        """Lets running requests finish first. False if the model was not loaded."""
        name = self.canonical(name)
        self._unsaved.pop(name, None)
        if self.is_starting(name) and self.status(name).state != "ready":
            _log.info("Starting without %s, which was unloaded", name)
        if first_load := self._starting.pop(name, None):
            first_load.cancel()
        supervisor = self._supervisors.get(name)
        if supervisor is None or supervisor.state == "unloaded":
            return False
        await asyncio.shield(supervisor.unload())
        return True

    async def forget(self, name: str) -> None:
        """Unloads a model that is being removed, and drops its status and its totals."""
        name = self.canonical(name)
        await self.unload(name)
        self.served.pop(name, None)
        self._launcher.forget(name)
        if name in self._supervisors and self._supervisors[name].idle:
            del self._supervisors[name], self.activity.totals[name]

    def keep_alive(self, name: str, seconds: float) -> None:
        """Until the model is unloaded, this replaces its `idle_unload_seconds`. 0 means at once."""
        if self._in_use(name):
            self._supervisors[name].keep_alive = seconds
            self._supervisors[name].touch()

    def generations(self, name: str) -> list[Generation]:
        return self._supervisors[name].generations if name in self._supervisors else []

    def check_queue(self, name: str, caller: Caller, arriving: int = 1) -> None:
        """Each key has a queue of its own, so that none can shut the others out."""
        own = sum(each.key == caller.name for each in self.generations(name))
        if own + arriving > self._settings.max_queue:
            raise OverloadedError(
                f"The queue of model '{name}' is full: the limit is {self._settings.max_queue} "
                "requests (--max-queue). Try again shortly."
            )

    def generate(
        self,
        model: OpenModel,
        request: GenerationRequest,
        outputs: OutputQueue,
        caller: Caller,
        *,
        streamed: bool,
        arrived: float,
    ) -> Generation:
        """Queues the request, loading the model if need be. Its events arrive in `outputs`."""
        self.check_queue(model.name, caller)
        generation = Generation(
            model.name, request, outputs, caller.name, self.activity, streamed=streamed,
            arrived=arrived,
        )  # fmt: skip
        self._admit(model, caller).submit(model, generation)
        return generation

    async def count_image_tokens(
        self, model: OpenModel, command: CountImageTokens, caller: Caller
    ) -> dict[str, int]:
        """Loads the model if need be. As with a request, a process that ends gets one retry."""
        for _ in range(2):
            counts = await self._admit(model, caller).count_image_tokens(model, command)
            if counts is not None:
                return counts
        raise ModelFailedError(f"Model '{model.name}' stopped while it measured the images.")

    def prefill_when_idle(self, model: OpenModel, request: IdlePrefillRequest) -> None:
        """It neither loads the model nor keeps it loaded."""
        if supervisor := self._supervisors.get(model.name):
            supervisor.prefill_when_idle(model, request)

    def abort(self, generation: Generation) -> None:
        """It ends a step later, with its counts so far."""
        if not generation.aborted and generation.summary is None:
            generation.aborted = True
            self._supervisors[generation.model].abort(generation)

    async def close(self) -> None:
        """Fails every request at once, and waits while the models write their disk caches."""
        self._closed = True
        error = OverloadedError("The server shut down before the answer was whole.")
        await asyncio.gather(*(each.close(error) for each in self._supervisors.values()))
        await self._launcher.close()

    def kill(self) -> None:
        """Cuts `close` short."""
        for supervisor in self._supervisors.values():
            supervisor.kill()

    def _admit(self, model: OpenModel, caller: Caller) -> Supervisor:
        """Raises if the model would need a slot that the caller may not take."""
        if self._in_use(model.name) is None:
            protected = caller.is_admin or model.name in self.served
            if not protected:
                self._slots.check(model.name, model.task)
            self._supervisor(model.name).protected = protected
        return self._supervisor(model.name)

    def _in_use(self, name: str) -> OpenModel | None:
        return self._supervisors[name].model if name in self._supervisors else None

    def _find(self, name: str, any_name: bool = False) -> tuple[Recipe, FileIdentity | None]:
        answering = any_name and name not in self.served
        try:
            entry = (self._catalog.answering if answering else self._catalog.find)(name)
        except UnknownModelError:
            if name in self.served:
                return self.served[name], None
            raise
        return entry.recipe, FileIdentity.of(entry.path) if entry.path else None

    async def _replace(self, recipe: Recipe, *, protect: bool = False) -> OpenModel:
        opened = await self._open(recipe)
        supervisor = self._supervisor(opened.name)
        supervisor.protected |= protect
        # Left half done, a change would strand the requests that wait for it.
        await asyncio.shield(supervisor.replace(opened))
        return opened

    async def _open(self, recipe: Recipe) -> OpenModel:
        """A file that cannot be opened counts as a failed load."""
        if self._in_use(recipe.model_name) is None:
            self._launcher.warm_up()
        try:
            return await self._launcher.open(recipe)
        except ModelLoadError as error:
            supervisor = self._supervisor(recipe.model_name)
            self.activity.totals_of(supervisor.name).load_failures += 1
            if supervisor.model is None and supervisor.idle:
                supervisor.give_up(error)
            raise

    def _supervisor(self, name: str) -> Supervisor:
        if self._closed:
            raise OverloadedError("The server is shutting down.")
        if name not in self._supervisors:
            totals = self.activity.totals_of(name)
            self._supervisors[name] = Supervisor(
                name, self._settings, totals, self._slots, self._launcher
            )
            self._supervisors[name].served = name in self.served
        return self._supervisors[name]
