"""Says where a model would go, without loading it."""

from foredraft.contracts.model import ModelSpec
from foredraft.contracts.placement import Placement
from foredraft.workers.isolation import call_isolated


def plan_model(spec: ModelSpec, reclaim: Placement | None = None) -> Placement:
    """Blocks for a few seconds. The memory that `reclaim` holds counts as free.

    Raises what the load would, where that can be known.
    """
    what = f"planned model '{spec.recipe.model_name}'"
    generates = spec.recipe.recipe_options.task == "generate"
    module = "foredraft.loading.check" if generates else "foredraft.pooling.loader"
    placement: Placement = call_isolated(what, f"{module}:plan", spec, reclaim)
    return placement
