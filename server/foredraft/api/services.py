"""What the routes work with."""

from dataclasses import dataclass
from typing import Literal

from starlette.requests import Request

from foredraft.api.settings import ServerSettings
from foredraft.api.tokenizing import Tokenizing
from foredraft.catalog.catalog import Catalog
from foredraft.workers.pool import ModelPool


@dataclass
class Services:
    settings: ServerSettings
    catalog: Catalog
    pool: ModelPool
    tokenizing: Tokenizing
    # `starting` lasts until the models named at startup are downloaded and loaded.
    phase: Literal["starting", "serving", "draining"] = "starting"

    @staticmethod
    def of(request: Request) -> "Services":
        services: Services = request.app.state.services
        return services
