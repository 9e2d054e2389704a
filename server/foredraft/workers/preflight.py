"""Finds what is wrong with a model before a working one is unloaded for it.

The module of an engine factory may have `check_spec(spec)`, which raises a `ForedraftError` for
what it can tell without loading.
"""

import importlib

from foredraft.contracts.model import ModelSpec
from foredraft.workers.isolation import call_isolated


def check_before_loading(spec: ModelSpec, engine_factory: str) -> None:
    """Blocks, and raises if the load is sure to fail."""
    what = f"checked model '{spec.recipe.model_name}'"
    call_isolated(what, f"{__name__}:run_check", spec, engine_factory)


def run_check(spec: ModelSpec, engine_factory: str) -> None:
    module = importlib.import_module(engine_factory.partition(":")[0])
    if check := getattr(module, "check_spec", None):
        check(spec)
