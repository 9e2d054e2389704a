"""Makes recipes of a GGUF, a Modelfile or Lemonade's user_models.json. It copies no weights."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foredraft.catalog.catalog import Catalog
from foredraft.catalog.checkpoint import (
    absolute_path,
    checkpoint_at,
    is_model_file,
    model_id_of,
)
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.catalog.formats.modelfile import Modelfile, parse_modelfile
from foredraft.catalog.recipe_edit import moved
from foredraft.catalog.recipe_file import parse_document, read_bytes, read_text
from foredraft.catalog.recipe_folders import as_recipe_error, load_document, load_recipe
from foredraft.catalog.recipe_reader import Entry, read_recipe
from foredraft.catalog.validation import FieldError, shown
from foredraft.contracts.errors import RecipeError


@dataclass(frozen=True)
class Import:
    """The arguments of `Catalog.add`."""

    name: str
    base: Entry
    changes: dict[str, Any] = field(default_factory=dict)


def read_imports(path: Path, catalog: Catalog) -> tuple[list[Import], list[str]]:
    """With a warning for whatever is left out."""
    path = absolute_path(str(path), Path())
    path = path / "Modelfile" if path.is_dir() else path
    with as_recipe_error(path):
        if is_model_file(path):
            return [Import(model_id_of(path), _gguf(path))], []
        text = read_text(path)
        if not (path.suffix.lower() == ".json" or text.lstrip().startswith("{")):
            return _modelfile(text, path, catalog)
        document = parse_document(read_bytes(path))
        if not document.keys() & {"checkpoint", "checkpoints"}:
            return _lemonade(document, path)
    entry = load_recipe(path)
    return [Import(entry.id, entry, {"aliases": list(entry.recipe.aliases) or None})], []


def _gguf(path: Path) -> Entry:
    if problem := facts_of(path).problem:
        raise RecipeError(problem)
    document = {"checkpoints": {"main": str(path)}, "recipe_options": {"mmproj_auto": True}}
    return read_recipe(document, Path(), "any")


def _modelfile(text: str, path: Path, catalog: Catalog) -> tuple[list[Import], list[str]]:
    modelfile, folder = parse_modelfile(text), path.parent
    name = re.sub(r"(?i)[-_.]?modelfile[-_.]?", "", path.name.removesuffix(".txt")) or folder.name
    return [import_modelfile(name, modelfile, folder, catalog)], list(modelfile.warnings())


def import_modelfile(new_name: str, modelfile: Modelfile, folder: Path, catalog: Catalog) -> Import:
    """It reads whatever file the Modelfile names. Raises `FieldError`."""
    adapters = tuple(str(absolute_path(adapter, folder)) for adapter in modelfile.adapters)
    changes, bases = replace(modelfile, adapters=adapters).settings(), []
    for name in modelfile.bases:
        file = absolute_path(name, folder)
        if os.path.isfile(file) and facts_of(file).kind == "projector":  # noqa: PTH113
            changes["checkpoints"] = {"mmproj": str(file)}
        else:
            bases.append(_base(name, file, catalog))
    if len(bases) != 1:
        raise FieldError("FROM", f"names {len(bases)} models. Name one, and at most its projector.")
    return Import(new_name, bases[0], changes)


def _base(name: str, file: Path, catalog: Catalog) -> Entry:
    if os.path.isfile(file):  # noqa: PTH113
        return _gguf(file)
    if entry := catalog.get(name) or catalog.get(name.removesuffix(":latest")):
        return entry
    with suppress(FieldError):
        checkpoint = checkpoint_at(name, "FROM", file.parent)
        if not Path(checkpoint).is_absolute():
            return read_recipe({"checkpoints": {"main": checkpoint}}, Path(), checkpoint)
    raise FieldError(
        "FROM",
        f"{shown(name)} is not a GGUF, a model of `foredraft list` or hf.co/ORG/REPO:QUANT. "
        "Ollama's registry is not read: pull its models with Ollama first.",
    )


def _lemonade(models: dict[str, Any], path: Path) -> tuple[list[Import], list[str]]:
    """One bad entry does not keep the others out."""
    beside = path.with_name("recipe_options.json")
    saved_options = load_document(beside) if beside.is_file() and beside != path else {}
    imports, warnings = [], []
    for key, document in models.items():
        name = f"user.{key.removeprefix('user.')}"
        try:
            if not isinstance(document, dict):
                raise FieldError("", f"is {shown(document)}, but should be an object: {{...}}.")
            entry = read_recipe(document, path.parent, name)
        except FieldError as fault:
            warnings.append(f"skipped {shown(key)}: {fault}")
            continue
        options = saved_options.get(name)
        base = replace(entry, document=moved(document, entry))
        imports.append(Import(name, base, {"recipe_options": options} if options else {}))
    if not imports:
        raise FieldError("", " ".join(["holds no model that can be added.", *warnings[:3]]))
    return imports, warnings
