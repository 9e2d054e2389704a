"""Opens a MODEL's tokenizer for the commands that need no weights."""

from collections.abc import Sequence
from pathlib import Path

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import UnknownModelError
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.llama.vocabulary import LlamaVocabulary


def vocabulary_of(model: str | None, folders: Sequence[Path]) -> tuple[Recipe, Vocabulary]:
    """None means the starter recipe. Nothing is downloaded."""
    catalog = Catalog(recipe_folders=folders)
    entry = catalog.resolve(model) if model else catalog.starter()
    path = catalog.locate_checkpoint(entry.recipe.checkpoints.main)
    if path is None:
        raise UnknownModelError(
            f"{entry.id} is not on this machine. Run: foredraft pull {model or entry.id}"
        )
    return entry.recipe, LlamaVocabulary.open(path)
