"""The recipes that this machine knows, and their model files."""

import copy
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from foredraft.catalog.checkpoint import (
    FORMS,
    HubCheckpoint,
    absolute_path,
    is_model_file,
    model_id_of,
)
from foredraft.catalog.files.model_files import (
    ModelFiles,
    named_checkpoints,
    parsed,
    running_checkpoints,
)
from foredraft.catalog.files.removal import Removal, carry_out, plan_removal, size_of
from foredraft.catalog.files.store import LocalGguf, Store, hub_cache_folder
from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.formats.llamacpp_args import Flag, map_command_line
from foredraft.catalog.progress import OnProgress
from foredraft.catalog.recipe_edit import Edit, edit_lock, edited
from foredraft.catalog.recipe_file import check_values
from foredraft.catalog.recipe_folders import (
    BrokenRecipe,
    as_recipe_error,
    load_recipe,
    scan,
    unused_path,
    with_flags,
)
from foredraft.catalog.recipe_reader import Entry, Origin, read_recipe
from foredraft.catalog.validation import FieldError, nearest, shown
from foredraft.contracts.bundled import bundled_folder
from foredraft.contracts.errors import InvalidRequestError, RecipeError, UnknownModelError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import ANY_MODEL, Recipe
from foredraft.platform.atomic import write_atomically

__all__ = ["STARTER", "BrokenRecipe", "Catalog", "Entry", "LocalGguf", "Removal", "default_home"]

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
        self._files = ModelFiles(self._store, self.home)
        self._arguments: dict[str, Entry] = {}
        # llama-server's flags for each model that the command line named, by id.
        self._flags: dict[str, Layer] = {}

    def entries(self) -> list[Entry]:
        return sorted(self._known().values(), key=lambda entry: entry.id.lower())

    def faults(self) -> list[BrokenRecipe]:
        return self._in_force()[1]

    def find(self, model_id: str) -> Entry:
        """By id or alias. Letter case and Lemonade's `user.` prefix may differ."""
        known = self._known()
        if entry := self._named(known, model_id):
            return entry
        raise _unknown(known, model_id)

    def get(self, model_id: str) -> Entry | None:
        return self._named(self._known(), model_id)

    def answering(self, model_id: str) -> Entry:
        """The model for a request: as `find`, or else the one whose aliases hold "*"."""
        known = self._known()
        entry = _by_id(known, model_id)
        # An alias may be the very name of a bundled recipe that the user never pulled.
        if entry is None or (entry.origin == "bundled" and not self.is_downloaded(entry.recipe)):
            entry = _by_alias(known, model_id, self._flags) or entry
        if entry := entry or _by_alias(known, ANY_MODEL, self._flags):
            return entry
        raise _unknown(known, model_id)

    def starter(self) -> Entry:
        return self.resolve(STARTER)

    def resolve(self, model: str, flags: Sequence[Flag] = ()) -> Entry:
        """Any MODEL of the command line. The result is known by its id from then on.

        `flags` are llama-server's, as (flag, values). They win over the recipe from then on too.
        """
        entry = self._resolve(model)
        try:
            layer = map_command_line(flags) if flags else self._flags.get(entry.id, Layer())
        except FieldError as fault:
            raise RecipeError(str(fault)) from None
        entry = with_flags(entry, layer)
        self._flags = self._flags | {entry.id: layer}
        return entry

    def _resolve(self, model: str) -> Entry:
        entries, broken = self._scan()
        entries |= self._arguments
        entry = _by_id(entries, model)
        for fault in broken:
            if fault.path.stem == model and (entry is None or entry.origin == "bundled"):
                raise RecipeError(fault.message)
        if entry is not None:
            return entry
        path = absolute_path(model, Path())
        is_file = os.path.isfile(path)  # noqa: PTH113
        if model.lower().endswith(".json") or (is_file and not is_model_file(path)):
            entry = load_recipe(path)
        elif is_file:
            entry = self._for_checkpoint(str(path))
        else:
            entry = _by_alias(entries, model, self._flags) or self._for_checkpoint(model)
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
        if entry := self._named(self._known(), model):
            return entry
        if "/" not in model and not model.lower().endswith(".gguf"):
            return self.find(model)
        return self.remote_checkpoint(model)

    def remote_checkpoint(self, checkpoint: str) -> Entry:
        self.check_remote_checkpoint(checkpoint)
        return self._for_checkpoint(checkpoint)

    def check_remote_checkpoint(self, checkpoint: str) -> None:
        """Refuses a path unless it lies in a configured folder or a recipe already names it."""
        path = parsed(checkpoint)
        if isinstance(path, HubCheckpoint):
            return
        folders = (self.home, self._store.hub_cache, *self._folders)
        if path.suffix.lower() == ".gguf" and any(map(path.is_relative_to, folders)):
            return
        if not any(str(path) in named_checkpoints(entry.recipe) for entry in self.entries()):
            raise InvalidRequestError(
                f"{shown(checkpoint)} is not a GGUF in the server's model folders. Put it in "
                "`models` under FOREDRAFT_HOME, or in a --recipes folder."
            )

    def is_downloaded(self, recipe: Recipe) -> bool:
        """Whether it can load. It may still lack a draft that `auto` would use."""
        return self._files.has_required(recipe)

    def locate(self, recipe: Recipe, *, brief: bool = False) -> ModelSpec | None:
        """None unless it can load. Never touches the network.

        The spec's recipe has the GGUF's own defaults where this one is silent. A `brief`
        one is quick, and good only for a listing.
        """
        return self._files.locate(recipe, brief)

    def locate_checkpoint(self, checkpoint: str) -> Path | None:
        return self._files.locate_checkpoint(checkpoint)

    def missing_files(self, recipe: Recipe) -> list[str]:
        """Those that the recipe names by path, so that no download can bring them back."""
        paths = [name for name in running_checkpoints(recipe) if isinstance(parsed(name), Path)]
        return [name for name in paths if self.locate_checkpoint(name) is None]

    def unfinished_bytes(self, recipe: Recipe) -> int | None:
        """None unless a download of one of its files was begun and has not ended."""
        files = self._files.unfinished(self._files.checkpoints(recipe))
        return sum(map(size_of, files)) if files else None

    def discard_unfinished(self, recipe: Recipe, but_for: Iterable[str] = ()) -> None:
        kept = set(self._files.unfinished(but_for))
        files = self._files.unfinished(self._files.checkpoints(recipe))
        carry_out(Removal(recipe.model_name, tuple(f for f in files if f not in kept), 0, ()))

    def fetch(self, recipe: Recipe, on_progress: OnProgress | None = None) -> ModelSpec:
        """Blocks while it downloads what is missing. An exception from `on_progress` cancels."""
        return self._files.fetch(recipe, on_progress)

    def fetch_checkpoint(self, checkpoint: str, on_progress: OnProgress | None = None) -> Path:
        return self._files.fetch_checkpoint(checkpoint, on_progress)

    def local_ggufs(self) -> list[LocalGguf]:
        return self._store.ggufs(self._folders)

    def document(self, model_id: str) -> dict[str, Any]:
        """The recipe as its file spells it."""
        return copy.deepcopy(self.find(model_id).document)

    def preview(self, model_id: str, changes: Mapping[str, Any]) -> Entry:
        """What `save` would give, with the same checks, writing nothing."""
        return self._edited(model_id, changes).entry

    def save(self, model_id: str, changes: Mapping[str, Any]) -> Entry:
        """Applies a JSON merge patch. A file that the command line named is changed in place.

        Any other recipe is written to the user's folder.
        """
        with edit_lock(self.home):
            edit = self._edited(model_id, changes)
            entry = edit.entry
            assert entry.path is not None
            try:
                write_atomically(entry.path.resolve(), edit.data)
            except OSError as error:
                raise RecipeError(f"{entry.path}: cannot be saved: {error.strerror}.") from error
            if entry.origin == "argument":
                self._arguments[entry.id] = load_recipe(entry.path)
            else:
                self._arguments.pop(entry.id, None)
            if entry.id in self._flags:
                self._flags[entry.id] = edit.flags
        return entry

    def removal(self, model_id: str) -> Removal:
        """What `remove` would do, deleting nothing."""
        entry = self.find(model_id)
        folders = self._recipe_folders()
        visible = [other for other in self._known().values() if other.id != entry.id]
        # What this recipe hides comes back. Only a bundled one does not lay claim to its files.
        hidden = [scan(some)[0].get(entry.id) for some in (folders, folders[:-1])]
        others = [e for e in hidden if e and e.origin != "bundled" and e.path != entry.path]
        return plan_removal(entry, visible + others, self.faults(), self._files)

    def remove(self, model_id: str) -> Removal:
        """Deletes a user's recipe, and the files that Foredraft fetched for a recipe alone."""
        with edit_lock(self.home):
            removal = self.removal(model_id)
            carry_out(removal)
            self._arguments.pop(removal.id, None)
            self._flags = {name: kept for name, kept in self._flags.items() if name != removal.id}
        return removal

    def _edited(self, model_id: str, changes: Mapping[str, Any]) -> Edit:
        current = self._named(self._known(), model_id)
        model_id = current.id if current else model_id
        with as_recipe_error(shown(model_id)):
            check_values({"model_name": model_id, "changes": dict(changes)})
            origin, path = self._destination(model_id, current)
            edit = edited(current, model_id, changes, path, self._flags.get(model_id, Layer()))
        for checkpoint in edit.new_checkpoints:
            self.check_remote_checkpoint(checkpoint)
        return replace(edit, entry=replace(edit.entry, origin=origin))

    def _destination(self, model_id: str, current: Entry | None) -> tuple[Origin, Path]:
        if current and current.origin == "argument" and current.path:
            return "argument", current.path
        saved = self._scan()[0].get(model_id)
        if saved is None or saved.origin != "user" or saved.path is None:
            return "user", unused_path(self._user_folder, model_id)
        if current and saved.recipe.checkpoints.main != current.recipe.checkpoints.main:
            raise RecipeError(
                f"{saved.path} has this name for another model. Rename one of the two."
            )
        return "user", saved.path

    def _for_checkpoint(self, model: str) -> Entry:
        if "/" not in model and not model.lower().endswith(".gguf"):
            try:
                return self.find(model)
            except UnknownModelError as error:
                raise UnknownModelError(f"{error} A model can also be {FORMS}.") from None
        checkpoint = parsed(model)
        if isinstance(checkpoint, Path) and not os.path.exists(checkpoint):  # noqa: PTH110
            raise UnknownModelError(f"{checkpoint} does not exist.")
        with as_recipe_error(model):
            name = model_id_of(checkpoint) if isinstance(checkpoint, Path) else model
            entry = read_recipe(
                {"model_name": name, "checkpoints": {"main": str(checkpoint)}}, Path(), name
            )
        # Settings that were saved for this very checkpoint still hold.
        saved = self._scan()[0].get(entry.id)
        is_same = saved and saved.recipe.checkpoints.main == entry.recipe.checkpoints.main
        return saved if saved and is_same else entry

    def _named(self, known: Mapping[str, Entry], name: str) -> Entry | None:
        return _by_id(known, name) or _by_alias(known, name, self._flags)

    def _known(self) -> dict[str, Entry]:
        return self._in_force()[0]

    def _in_force(self) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
        """A later edit can set a recipe against its flags. Then only that recipe is broken."""
        (entries, broken), flags = self._scan(), self._flags
        entries |= self._arguments
        for name in flags.keys() & entries.keys():
            try:
                entries[name] = with_flags(entries[name], flags[name])
            except RecipeError as error:
                broken.append(BrokenRecipe(entries.pop(name).path or Path(name), str(error)))
        return entries, broken

    def _scan(self) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
        return scan(self._recipe_folders())

    def _recipe_folders(self) -> list[tuple[Origin, Path]]:
        folders: list[tuple[Origin, Path]] = [("bundled", bundled_folder("recipes"))]
        folders += [("folder", folder) for folder in self._folders if folder != self._user_folder]
        return [*folders, ("user", self._user_folder)]


def _by_id(entries: Mapping[str, Entry], model_id: str) -> Entry | None:
    """Letter case and Lemonade's `user.` prefix may differ."""
    if model_id in entries:
        return entries[model_id]
    wanted = model_id.lower().removeprefix("user.")
    alike = [
        entry for name, entry in entries.items() if name.lower().removeprefix("user.") == wanted
    ]
    return alike[0] if len(alike) == 1 else None


def _by_alias(entries: Mapping[str, Entry], alias: str, preferred: Container[str]) -> Entry | None:
    """Among several, one of the `preferred` ids wins, and then the latest folder's."""
    claiming = [e for e in entries.values() if alias.lower() in map(str.lower, e.recipe.aliases)]
    return max(reversed(claiming), key=lambda entry: entry.id in preferred, default=None)


def _unknown(entries: Mapping[str, Entry], model_id: str) -> UnknownModelError:
    close = nearest(model_id, entries, 0.6)
    hint = f"Did you mean {shown(close)}?" if close else "`foredraft list` shows the recipes."
    return UnknownModelError(f"The model {shown(model_id)} does not exist. {hint}")
