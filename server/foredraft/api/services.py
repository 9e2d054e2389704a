"""What the routes work with."""

import asyncio
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from starlette.requests import Request

from foredraft.api.http.call import Call
from foredraft.api.management.downloads import Downloads
from foredraft.api.serving.tokenizers import TokenizerPool
from foredraft.api.settings import ServerSettings
from foredraft.catalog.catalog import Catalog
from foredraft.chat.dates import ConversationDates
from foredraft.contracts.errors import ModelLoadError, NotDownloadedError, OverloadedError
from foredraft.contracts.model import ModelSpec
from foredraft.workers.open_model import OpenModel
from foredraft.workers.pool import ModelPool


@dataclass
class Services:
    settings: ServerSettings
    catalog: Catalog
    pool: ModelPool
    tokenizers: TokenizerPool
    # `starting` lasts until the models named at startup are downloaded and loaded.
    phase: Literal["starting", "serving", "draining"] = "starting"

    @cached_property
    def downloads(self) -> Downloads:
        return Downloads(self.catalog)

    @cached_property
    def dates(self) -> ConversationDates:
        return ConversationDates()

    @staticmethod
    def of(request: Request) -> "Services":
        services: Services = request.app.state.services
        return services

    async def open_model(self, request: Request, name: str) -> OpenModel:
        """From here on, an error counts as a failed request of that model."""
        if self.phase == "draining":
            raise OverloadedError("The server is shutting down.")
        name = (await self.pool.recipe(name, any_name=True)).model_name
        try:
            model = await self.pool.open(name)
        except NotDownloadedError:
            download = self.downloads.listed().get(name)
            is_next = self.phase == "starting" and name in self.pool.served
            if is_next or (download and not download.error):
                raise OverloadedError(f"Model '{name}' is still being downloaded.") from None
            raise
        except ModelLoadError:
            Call.of(request.scope).model = name
            raise
        Call.of(request.scope).model = name
        return model

    async def downloaded_models(self) -> dict[str, ModelSpec]:
        """By id. Those named at startup come first, and a loaded one has the settings in force."""
        catalog, pool = self.catalog, self.pool
        loaded = {each.name: each.recipe for each in pool.statuses() if each.recipe}

        def locate() -> dict[str, ModelSpec]:
            recipes = pool.served | {each.id: each.recipe for each in catalog.entries()} | loaded
            specs = {name: catalog.locate(each, brief=True) for name, each in recipes.items()}
            return {name: spec for name, spec in specs.items() if spec}

        return await asyncio.to_thread(locate)
