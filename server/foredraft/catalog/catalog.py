"""The models that this machine knows: their files, and changes to their recipes."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from foredraft.catalog.checkpoint import HubCheckpoint
from foredraft.catalog.files.model_files import named_checkpoints, parsed
from foredraft.catalog.files.removal import Removal, carry_out, plan_removal, size_of
from foredraft.catalog.files.store import LocalGguf
from foredraft.catalog.files.uploads import upload_path
from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.index import STARTER, ModelIndex
from foredraft.catalog.recipe_edit import Edit, edit_lock, edited
from foredraft.catalog.recipe_file import check_values
from foredraft.catalog.recipe_folders import as_recipe_error, load_recipe, scan, unused_path
from foredraft.catalog.recipe_reader import Entry, Origin
from foredraft.catalog.validation import shown
from foredraft.contracts.errors import InvalidRequestError, RecipeError
from foredraft.contracts.recipe import Recipe
from foredraft.platform.atomic import write_atomically

__all__ = ["STARTER", "Catalog", "Entry", "Removal"]


class Catalog(ModelIndex):
    def resolve_remote(self, model: str) -> Entry:
        """A MODEL named over HTTP: an id, a Hub checkpoint, or a GGUF in the configured folders."""
        if entry := self.get(model):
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
        folders = (self.home, self.store.hub_cache, *self._model_folders)
        if path.suffix.lower() == ".gguf" and any(map(path.is_relative_to, folders)):
            return
        if not any(
            str(path) in named_checkpoints(entry.recipe) for entry in self._known().values()
        ):
            raise InvalidRequestError(
                f"{shown(checkpoint)} is not a GGUF in the server's model folders. Put it in "
                "`models` under FOREDRAFT_HOME, or in a --recipes folder."
            )

    @property
    def download_setup(self) -> str:
        """Two processes that have the same fetch the same files into the same folders."""
        variables = [os.environ.get(name) for name in ("HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_TOKEN")]
        return hashlib.sha256(repr((self.store, variables)).encode()).hexdigest()

    def upload_path(self, digest: str) -> Path:
        """Where the upload with this digest lies, or would."""
        return upload_path(self.store.uploads, digest)

    def discard_uploads(self, recipe: Recipe) -> None:
        """Deletes those of its uploads that no recipe names any more."""
        for entry in self.entries():
            main = entry.recipe.checkpoints.main
            if entry.source == "upload" and main in named_checkpoints(recipe):
                self.remove(entry.id)

    def unfinished_bytes(self, recipe: Recipe) -> int | None:
        """None unless a download of one of its files was begun and has not ended."""
        files = self.unfinished(self.checkpoints(recipe))
        return sum(map(size_of, files)) if files else None

    def discard_unfinished(self, recipe: Recipe, but_for: Iterable[str] = ()) -> None:
        kept = set(self.unfinished(but_for))
        files = self.unfinished(self.checkpoints(recipe))
        carry_out(Removal(recipe.model_name, tuple(f for f in files if f not in kept), 0, ()))

    def local_ggufs(self) -> list[LocalGguf]:
        files = {file.path: file for file in self.store.ggufs(self._model_folders)}
        for entry in self._known().values():
            main = entry.recipe.checkpoints.main
            if entry.source and (path := self.locate_checkpoint(main)) and path not in files:
                files[path] = LocalGguf(main, path, round((entry.size_gb or 0) * 1e9), entry.id)
        return list(files.values())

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
            _write(edit)
            if entry.origin == "argument" and entry.path:
                self._arguments[entry.id] = load_recipe(entry.path)
            else:
                self._arguments.pop(entry.id, None)
            if self._flags_of(entry.id) != edit.flags:
                self._flags = self._flags | {entry.id: edit.flags}
        return entry

    def add(
        self,
        name: str,
        base: Entry,
        changes: Mapping[str, Any],
        *,
        overwrite: bool = False,
        is_remote: bool = False,
    ) -> Entry:
        """Saves a copy of `base` under a new name, with a merge patch and without its aliases.

        A request that `is_remote` can name only the files that it could in `save`.
        """
        with edit_lock(self.home), as_recipe_error(shown(name)):
            check_values({"model_name": name, "changes": dict(changes)})
            saved = self._scan()[0].get(name)
            own = saved.path if saved and saved.origin == "user" else None
            path = own or unused_path(self._user_folder, name)
            edit = edited(base, name, {"aliases": None, **changes}, path, Layer())
            if saved and own and not overwrite and saved.recipe != edit.entry.recipe:
                raise RecipeError(f"{own} already has the name {shown(name)}. Choose another.")
            for checkpoint in edit.new_checkpoints if is_remote else ():
                self.check_remote_checkpoint(checkpoint)
            _write(edit)
        return replace(edit.entry, origin="user")

    def removal(self, model_id: str) -> Removal:
        """What `remove` would do, deleting nothing."""
        entry = self.find(model_id)
        folders = self._recipe_folders()
        visible = [other for other in self.entries() if other.id != entry.id]
        # What this recipe hides comes back. Only a bundled one does not lay claim to its files.
        hidden = [scan(some)[0].get(entry.id) for some in (folders, folders[:-1])]
        others = [e for e in hidden if e and e.origin != "bundled" and e.path != entry.path]
        found = self._discover(self._scan()[0] | self._arguments)[0].get(entry.id)
        return plan_removal(entry, found, visible + others, self._scan()[1], self)

    def remove(self, model_id: str) -> Removal:
        """Deletes a user's recipe, and the files that Foredraft fetched for a recipe alone.

        A discovered model whose file stays is hidden.
        """
        with edit_lock(self.home):
            removal = self.removal(model_id)
            if removal.hidden:
                self._discovery.set_hidden(self.hidden() | {removal.id: removal.hidden})
            carry_out(removal)
            self._arguments.pop(removal.id, None)
            self._flags = {name: kept for name, kept in self._flags.items() if name != removal.id}
        return removal

    def hidden(self) -> dict[str, str]:
        """The checkpoint of each discovered model that was removed."""
        return self._discovery.hidden()

    def unhide(self, model_id: str) -> None:
        if name := self._discovery.hidden_as(model_id):
            with edit_lock(self.home):
                self._discovery.set_hidden({k: v for k, v in self.hidden().items() if k != name})

    @property
    def _model_folders(self) -> tuple[Path, ...]:
        return (*self._folders, *filter(None, [self.sources.models_dir]))

    def _edited(self, model_id: str, changes: Mapping[str, Any]) -> Edit:
        current = self.get(model_id)
        model_id = current.id if current else model_id
        with as_recipe_error(shown(model_id)):
            check_values({"model_name": model_id, "changes": dict(changes)})
            origin, path = self._destination(model_id, current)
            edit = edited(current, model_id, changes, path, self._flags_of(model_id))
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


def _write(edit: Edit) -> None:
    assert edit.entry.path is not None
    try:
        write_atomically(edit.entry.path.resolve(), edit.data)
    except OSError as error:
        raise RecipeError(f"{edit.entry.path}: cannot be saved: {error.strerror}.") from error
