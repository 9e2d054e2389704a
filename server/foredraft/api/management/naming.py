"""Finds the recipe that a management request means, and the changes that it asks for."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from foredraft.api.serving.fields import Body
from foredraft.catalog.catalog import Catalog, Entry
from foredraft.contracts.errors import InvalidRequestError, UnknownModelError
from foredraft.contracts.recipe import Recipe

Json = dict[str, Any]
ModelName = Annotated[str, Field(min_length=1, max_length=512)]


class RecipeChanges(Body):
    """The other keys are a JSON merge patch of the recipe: null removes a setting."""

    model_config = ConfigDict(extra="allow")

    model_name: ModelName


@dataclass(frozen=True)
class Wanted:
    """`recipe` already has `changes` applied. Nothing has been written."""

    recipe: Recipe
    changes: Json
    is_new: bool

    @property
    def name(self) -> str:
        return self.recipe.model_name


def find_wanted(catalog: Catalog, model_name: str, changes: Json) -> Wanted:
    """Blocks. `model_name` is a recipe's id, a checkpoint, or a new id if `changes` has one."""
    if not changes.keys() & {"checkpoint", "checkpoints"}:
        entry = catalog.resolve_remote(model_name)
        if known(catalog, model_name) is None:
            changes = {"checkpoints": {"main": entry.recipe.checkpoints.main}, **changes}
        elif not changes:
            return Wanted(entry.recipe, {}, is_new=False)
        model_name = entry.id
    recipe = catalog.preview(model_name, changes).recipe
    existing = known(catalog, model_name)
    if existing is not None and existing.recipe.checkpoints != recipe.checkpoints:
        raise InvalidRequestError(
            f"The recipe '{existing.id}' already means {existing.recipe.checkpoints.main}. "
            "Choose another model_name, or change the recipe with POST /v1/recipes.",
            "model_name",
        )
    return Wanted(recipe, changes, is_new=existing is None)


def known(catalog: Catalog, model_name: str) -> Entry | None:
    try:
        return catalog.find(model_name)
    except UnknownModelError:
        return None


def success(message: str, **details: Any) -> Json:
    """Lemonade's answer to a command."""
    return {"status": "success", "message": message, **details}
