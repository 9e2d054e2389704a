"""The recipes that this machine knows, and their model files."""

import json
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from foredraft.catalog.atomic import write_atomically
from foredraft.catalog.checkpoint import (
    FORMS,
    HubCheckpoint,
    absolute_path,
    model_id_of,
    parse_checkpoint,
    parts,
)
from foredraft.catalog.faults import nearest, shown
from foredraft.catalog.fetch import fetch_in_child
from foredraft.catalog.progress import OnProgress
from foredraft.catalog.recipe_file import check_values, within_limit
from foredraft.catalog.recipe_folders import (
    BrokenRecipe,
    faults_of,
    load_document,
    load_recipe,
    scan,
    unused_path,
)
from foredraft.catalog.recipe_patch import moved, patched
from foredraft.catalog.recipe_reader import Entry, Origin, read_recipe, with_template_text
from foredraft.catalog.store import LocalGguf, Store, hub_cache_folder
from foredraft.contracts.bundled import bundled_folder
from foredraft.contracts.errors import InvalidRequestError, RecipeError, UnknownModelError
from foredraft.contracts.gguf_header import read_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe

__all__ = ["STARTER", "BrokenRecipe", "Catalog", "Entry", "LocalGguf", "default_home"]

STARTER = "smollm2-1.7b"


def default_home() -> Path:
    home = os.environ.get("FOREDRAFT_HOME")
    return Path(home) if home else platformdirs.user_data_path("foredraft", appauthor=False)


class Catalog:
    """Reads the folders anew at each call, so edits need no restart. Safe across threads."""

    def __init__(self, home: Path | None = None, recipe_folders: Iterable[Path] = ()) -> None:
        self.home = absolute_path(str(home or default_home()), Path())
        self._folders = tuple(absolute_path(str(folder), Path()) for folder in recipe_folders)
        for folder in self._folders:
            if not folder.is_dir():
                raise RecipeError(f"{folder} is not a folder of recipes.")
        self._user_folder = self.home / "recipes"
        self._store = Store(self.home / "models", hub_cache_folder())
        self._arguments: dict[str, Entry] = {}
        self._saving = threading.Lock()

    def entries(self) -> list[Entry]:
        return sorted(self._known().values(), key=lambda entry: entry.id.lower())

    def faults(self) -> list[BrokenRecipe]:
        return self._scan()[1]

    def find(self, model_id: str) -> Entry:
        """By id alone. Letter case and Lemonade's `user.` prefix may differ."""
        known = self._known()
        if entry := _lookup(known, model_id):
            return entry
        close = nearest(model_id, known, 0.6)
        hint = f"Did you mean {shown(close)}?" if close else "`foredraft list` shows the recipes."
        raise UnknownModelError(f"The model {shown(model_id)} does not exist. {hint}")

    def starter(self) -> Entry:
        return self.resolve(STARTER)

    def resolve(self, model: str) -> Entry:
        """Any MODEL of the command line. The result is known by its id from then on."""
        entries, broken = self._scan()
        entry = _lookup(entries | self._arguments, model)
        for fault in broken:
            if fault.path.stem == model and (entry is None or entry.origin == "bundled"):
                raise RecipeError(fault.message)
        if entry is not None:
            return entry
        path = absolute_path(model, Path())
        if model.lower().endswith(".json"):
            entry = load_recipe(path)
        else:
            entry = self._for_checkpoint(str(path) if os.path.isfile(path) else model)  # noqa: PTH113
        if entry.origin == "argument":
            earlier = self._arguments.setdefault(entry.id, entry)
            if earlier.recipe != entry.recipe:
                raise RecipeError(
                    f"{model} and {earlier.path or earlier.recipe.checkpoints.main} would both "
                    f"have the id {shown(entry.id)}. Give one a recipe with another model_name."
                )
        return entry

    def resolve_remote(self, model: str) -> Entry:
        """A MODEL named over HTTP: an id, a Hub checkpoint, or a GGUF in the configured folders."""
        if entry := _lookup(self._known(), model):
            return entry
        if "/" not in model and not model.lower().endswith(".gguf"):
            return self.find(model)
        self.check_remote_checkpoint(model)
        return self._for_checkpoint(model)

    def check_remote_checkpoint(self, checkpoint: str) -> None:
        """Refuses a path unless it lies in a configured folder or a recipe already names it."""
        path = _parse(checkpoint)
        if isinstance(path, HubCheckpoint):
            return
        folders = (self.home, self._store.hub_cache, *self._folders)
        if path.suffix.lower() == ".gguf" and any(map(path.is_relative_to, folders)):
            return
        if not any(str(path) in _checkpoints(entry.recipe) for entry in self.entries()):
            raise InvalidRequestError(
                f"{shown(checkpoint)} is not a GGUF in the server's model folders. Put it in "
                "`models` under FOREDRAFT_HOME, or in a --recipes folder."
            )

    def is_downloaded(self, recipe: Recipe) -> bool:
        return self.locate(recipe) is not None

    def locate(self, recipe: Recipe) -> ModelSpec | None:
        """None unless every file is on disk. Never touches the network."""
        found = [self.locate_checkpoint(checkpoint) for checkpoint in _needed(recipe)]
        paths = [path for path in found if path is not None]
        return self._spec(recipe, paths) if len(paths) == len(found) else None

    def locate_checkpoint(self, checkpoint: str) -> Path | None:
        return self._store.locate(_parse(checkpoint))

    def fetch(self, recipe: Recipe, on_progress: OnProgress | None = None) -> ModelSpec:
        """Blocks while it downloads what is missing. An exception from `on_progress` cancels."""
        paths = [self.fetch_checkpoint(checkpoint, on_progress) for checkpoint in _needed(recipe)]
        return self._spec(recipe, paths)

    def fetch_checkpoint(self, checkpoint: str, on_progress: OnProgress | None = None) -> Path:
        source = _parse(checkpoint)
        if isinstance(source, HubCheckpoint):
            source = self._store.locate(source) or fetch_in_child(source, self._store, on_progress)
        for part in parts(str(source)):
            read_header(Path(part))
        return source

    def local_ggufs(self) -> list[LocalGguf]:
        return self._store.ggufs(self._folders)

    def document(self, model_id: str) -> dict[str, Any]:
        """The recipe as its file spells it."""
        entry = self.find(model_id)
        if entry.path is not None:
            return load_document(entry.path)
        return {"model_name": entry.id, "checkpoints": {"main": entry.recipe.checkpoints.main}}

    def preview(self, model_id: str, changes: Mapping[str, Any]) -> Entry:
        """What `save` would give, with the same checks, writing nothing."""
        return self._changed(model_id, changes)[0]

    def save(self, model_id: str, changes: Mapping[str, Any]) -> Entry:
        """Applies a JSON merge patch, and writes the result to the user's folder."""
        with self._saving:
            entry, data = self._changed(model_id, changes)
            assert entry.path is not None
            try:
                write_atomically(entry.path, data)
            except OSError as error:
                raise RecipeError(f"{entry.path}: cannot be saved: {error.strerror}.") from error
            self._arguments.pop(entry.id, None)
        return entry

    def _changed(self, model_id: str, changes: Mapping[str, Any]) -> tuple[Entry, bytes]:
        current = _lookup(self._known(), model_id)
        model_id = current.id if current else model_id
        saved = self._scan()[0].get(model_id)
        path = saved.path if saved and saved.origin == "user" else None
        if path and saved and current and saved.recipe.checkpoints != current.recipe.checkpoints:
            raise RecipeError(f"{path} has this name for another model. Rename one of the two.")
        with faults_of(shown(model_id)):
            check_values({"model_name": model_id, "changes": dict(changes)})
            path = path or unused_path(self._user_folder, model_id)
            document, before = {}, None
            if current is not None:
                document = self.document(model_id)
                before = read_recipe(document, (current.path or path).parent, model_id)
                if current.path != path:
                    document = moved(document, before)
            document = patched(document, changes) | {"model_name": model_id}
            entry = read_recipe(document, path.parent, model_id)
            self._check_remote_changes(before, entry)
            data = json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n"
            within_limit(data)
            return replace(with_template_text(entry), origin="user", path=path), data

    def _check_remote_changes(self, before: Entry | None, after: Entry) -> None:
        template = before.recipe.recipe_options.chat_template if before else None
        if after.recipe.recipe_options.chat_template not in (None, template):
            raise InvalidRequestError(
                "A request cannot set a chat template. Edit the recipe's file.",
                "recipe_options.chat_template",
            )
        servers = before.recipe.recipe_options.rpc_servers if before else ()
        if after.recipe.recipe_options.rpc_servers != servers:
            raise InvalidRequestError(
                "A request cannot set RPC servers. Edit the recipe's file.",
                "recipe_options.rpc_servers",
            )
        for checkpoint in _checkpoints(after.recipe):
            self.check_remote_checkpoint(checkpoint)

    def _for_checkpoint(self, model: str) -> Entry:
        if "/" not in model and not model.lower().endswith(".gguf"):
            try:
                return self.find(model)
            except UnknownModelError as error:
                raise UnknownModelError(f"{error} A model can also be {FORMS}.") from None
        checkpoint = _parse(model)
        if isinstance(checkpoint, Path) and not os.path.exists(checkpoint):  # noqa: PTH110
            raise UnknownModelError(f"{checkpoint} does not exist.")
        with faults_of(model):
            name = model_id_of(checkpoint) if isinstance(checkpoint, Path) else model
            entry = read_recipe({"checkpoint": str(checkpoint)}, Path(), name)
        # Settings that were saved for this very checkpoint still hold.
        saved = self._scan()[0].get(entry.id)
        return saved if saved and saved.recipe.checkpoints == entry.recipe.checkpoints else entry

    def _spec(self, recipe: Recipe, paths: list[Path]) -> ModelSpec:
        draft = paths[1] if len(paths) > 1 else None
        return ModelSpec(recipe, paths[0], draft, self.home / "tuning")

    def _known(self) -> dict[str, Entry]:
        return self._scan()[0] | self._arguments

    def _scan(self) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
        folders: list[tuple[Origin, Path]] = [("bundled", bundled_folder("recipes"))]
        folders += [("folder", folder) for folder in self._folders if folder != self._user_folder]
        return scan([*folders, ("user", self._user_folder)])


def _lookup(entries: Mapping[str, Entry], model_id: str) -> Entry | None:
    if model_id in entries:
        return entries[model_id]
    wanted = model_id.lower().removeprefix("user.")
    alike = [
        entry for name, entry in entries.items() if name.lower().removeprefix("user.") == wanted
    ]
    return alike[0] if len(alike) == 1 else None


def _parse(checkpoint: str) -> HubCheckpoint | Path:
    try:
        return parse_checkpoint(checkpoint)
    except ValueError as error:
        raise UnknownModelError(str(error)) from None


def _checkpoints(recipe: Recipe) -> list[str]:
    draft = recipe.speculative_config.draft_model
    return [recipe.checkpoints.main, *([draft] if draft else [])]


def _needed(recipe: Recipe) -> list[str]:
    """A draft model that no chosen drafter would run is neither fetched nor loaded."""
    chosen = recipe.speculative_config.spec_types
    runs_draft = any(name == "auto" or name.startswith("draft-") for name in chosen)
    return _checkpoints(recipe) if runs_draft else [recipe.checkpoints.main]
