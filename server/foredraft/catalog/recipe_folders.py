"""Finds and loads recipe files."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.recipe_file import parse_document, read_bytes
from foredraft.catalog.recipe_reader import Entry, Origin, read_recipe, with_template_text
from foredraft.catalog.validation import FieldError
from foredraft.contracts.errors import RecipeError


@dataclass(frozen=True)
class BrokenRecipe:
    path: Path
    message: str


@contextmanager
def as_recipe_error(source: object) -> Iterator[None]:
    try:
        yield
    except FieldError as fault:
        raise RecipeError(f"{source}: {fault}" if source else str(fault)) from None


def load_document(path: Path) -> dict[str, Any]:
    with as_recipe_error(path):
        return parse_document(read_bytes(path))


def load_recipe(path: Path, origin: Origin = "argument") -> Entry:
    document = load_document(path)
    with as_recipe_error(path):
        entry = with_template_text(read_recipe(document, path.absolute().parent, path.stem))
    return replace(entry, origin=origin, path=path.absolute())


def with_flags(entry: Entry, flags: Layer) -> Entry:
    """The recipe under the command line's flags."""
    if flags == Layer():
        return entry
    folder = entry.path.parent if entry.path else Path()
    with as_recipe_error(entry.id):
        flagged = with_template_text(read_recipe(entry.document, folder, entry.id, flags))
    if entry.origin != "discovered":
        return replace(flagged, origin=entry.origin, path=entry.path)
    dropped = (*entry.recipe.dropped, *flagged.recipe.dropped)
    recipe = flagged.recipe.model_copy(update={"dropped": dropped})
    return replace(entry, recipe=recipe, warnings=(*entry.warnings, *flagged.warnings))


def scan(folders: Sequence[tuple[Origin, Path]]) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
    """A recipe in a later folder shadows one of the same name in an earlier folder."""
    entries: dict[str, Entry] = {}
    broken = []
    for origin, folder in folders:
        for path in _recipe_files(folder):
            try:
                entry = load_recipe(path, origin)
            except RecipeError as error:
                broken.append(BrokenRecipe(path, str(error)))
                continue
            hidden = entries.get(entry.id)
            if hidden is not None and hidden.origin != "bundled" and hidden.path != entry.path:
                warning = f"model_name: hides the recipe of the same name in {hidden.path}."
                entry = replace(entry, warnings=(*entry.warnings, warning))
            entries[entry.id] = entry
    return entries, broken


def unused_path(folder: Path, model_id: str) -> Path:
    """A file directly inside `folder`, whatever the id holds."""
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", model_id).strip(".-")[:100]
    digest = hashlib.sha256(model_id.encode()).hexdigest()[:8]
    if stem != model_id or stem.lower().endswith(".schema"):
        stem = f"{stem or 'recipe'}-{digest}"
    path, copies = folder / f"{stem}.json", 1
    while os.path.lexists(path):
        copies += 1
        path = folder / f"{stem}-{copies}.json"
    return path


def _recipe_files(folder: Path) -> list[Path]:
    found = []
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            lower = name.lower()
            if lower.endswith(".json") and not lower.endswith(".schema.json") and name[0] != ".":
                found.append(Path(root, name))
    return sorted(found)
