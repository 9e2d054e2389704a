"""What several servers' routes say about a model."""

import asyncio

from foredraft.api.services import Services
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.pooling import pooling_context
from foredraft.workers.open_model import OpenModel
from foredraft.workers.pool import ModelPool

# For a GGUF that does not say, as when it is loaded.
_ASSUMED_CONTEXT = 4096


def context_in_force(pool: ModelPool, model: OpenModel) -> int:
    """Until the load settles it, this is the most that it can be."""
    if (info := pool.status(model.name).info) is not None:
        return info.context_size
    options, trained = model.recipe.recipe_options, model.vocabulary.trained_context
    if options.task != "generate":
        return pooling_context(options.ctx_size, trained)
    return options.ctx_size or trained or _ASSUMED_CONTEXT


async def downloaded_models(services: Services) -> dict[str, ModelSpec]:
    """By id. Those named at startup come first, and a loaded one has the settings in force."""
    catalog, pool = services.catalog, services.pool
    loaded = {each.name: each.recipe for each in pool.statuses() if each.recipe}

    def locate() -> dict[str, ModelSpec]:
        recipes = pool.served | {each.id: each.recipe for each in catalog.entries()} | loaded
        return {
            name: spec
            for name, each in recipes.items()
            if (spec := catalog.locate(each, brief=True))
        }

    return await asyncio.to_thread(locate)
