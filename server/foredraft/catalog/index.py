"""Every model that this machine knows, by name: recipes, discovered models and arguments."""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from foredraft.catalog.checkpoint import FORMS, absolute_path, is_model_file, model_id_of
from foredraft.catalog.discovery.models import Discovery, Sources
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.catalog.files.model_files import ModelFiles, named_checkpoints, parsed
from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.formats.llamacpp_args import Flag, map_command_line
from foredraft.catalog.names import Listing, by_alias, by_id
from foredraft.catalog.recipe_folders import (
    BrokenRecipe,
    as_recipe_error,
    load_recipe,
    scan,
    with_flags,
)
from foredraft.catalog.recipe_reader import FETCHED, Entry, Origin, read_recipe
from foredraft.catalog.validation import nearest, shown
from foredraft.contracts.errors import RecipeError, UnknownModelError
from foredraft.contracts.files import bundled_folder, default_home
from foredraft.contracts.recipe import ANY_MODEL, Recipe

STARTER = "smollm2-1.7b"


class ModelIndex(ModelFiles):
    """Reads the recipes anew at each call, so edits need no restart. Safe across threads."""

    def __init__(
        self,
        home: Path | None = None,
        recipe_folders: Iterable[Path] = (),
        sources: Sources | None = None,
    ) -> None:
        super().__init__(absolute_path(str(home or default_home()), Path()))
        self.sources = sources or Sources.read()
        # What `default` means on a server that starts with no model.
        self.default_name: str | None = None
        self._folders = tuple(absolute_path(str(folder), Path()) for folder in recipe_folders)
        for folder in self._folders:
            if not folder.is_dir():
                raise RecipeError(f"{folder} is not a folder of recipes.")
        self._user_folder = self.home / "recipes"
        self._discovery = Discovery(self.home, self.store, self.sources)
        self._arguments: dict[str, Entry] = {}
        # llama-server's flags for each model that the command line named, and for all the others.
        self._flags: dict[str, Layer] = {}
        self._shared_flags = Layer()
        # As they were given: a save takes the keys that it sets out of `_flags`.
        self._given_flags: dict[str, Layer] = {}
        self._listing = Listing()

    def entries(self, pending: Iterable[Recipe] = ()) -> list[Entry]:
        """A download is listed only under the recipes that name it, `pending` ones included."""
        known = self._known().values()
        recipes = [*pending, *(each.recipe for each in known if each.origin != "discovered")]
        named = {path for recipe in recipes for path in self._fetched_for(recipe)}
        listed = (
            each
            for each in known
            if each.source not in FETCHED or named.isdisjoint(self._fetched_for(each.recipe))
        )
        return sorted(listed, key=lambda entry: entry.id.lower())

    def faults(self) -> list[BrokenRecipe]:
        recipes, broken = self._scan()
        entries, unreadable = self._with_discovered(recipes | self._arguments)
        if preset := self.sources.preset:
            names = {name.lower() for name in (*entries, *self._discovery.hidden())}
            broken += [
                BrokenRecipe(preset.path, f"{preset.path}: [{name}] is no model's id. Add `model`.")
                for name in preset.sections
                if name.lower() not in names
            ]
        return [*broken, *self._in_force(entries)[1], *unreadable]

    def get(self, model_id: str) -> Entry | None:
        """By id or alias. Letter case and Lemonade's `user.` prefix may differ."""
        name = self._canonical(model_id)
        return self._meant(self._known(name), name)

    def find(self, model_id: str) -> Entry:
        if entry := self.get(model_id):
            return entry
        raise self._unknown(model_id)

    def answering(self, model_id: str) -> Entry:
        """The model for a request: as `find`, or else the one whose aliases hold "*"."""
        name = self._canonical(model_id)
        known = self._known(name, answering=True)
        if entry := self._meant(known, name, answering=True):
            return entry
        if entry := self._meant(known, ANY_MODEL):
            self._listing.add_unknown(name)
            return entry
        raise self._unknown(name)

    def starter(self) -> Entry:
        return self.resolve(STARTER)

    def startup_models(self) -> list[str]:
        """What a server loads when no model is named. Nobody who has models needs the starter."""
        preset = self.sources.preset
        if names := [k for k, v in preset.sections.items() if v.loads_on_startup] if preset else []:
            return names
        is_named = preset or self.sources.models_dir
        if not is_named and (starter := self.get(STARTER)) and not self._is_only_offered(starter):
            return [STARTER]
        ranked = [
            (each.source in ("preset", "models-dir"), path.stat().st_mtime, each.id)
            for each in self.entries()
            if each.origin != "bundled"
            if (path := self.locate_checkpoint(each.recipe.checkpoints.main))
            if (facts := facts_of(path, brief=True)).kind == "model"
            if facts.under(each.recipe).recipe_options.task == "generate"
        ]
        self.default_name = max(ranked)[-1] if ranked else None
        return [] if ranked or is_named else [STARTER]

    def resolve(self, model: str, flags: Sequence[Flag] = ()) -> Entry:
        """Any MODEL of the command line. The result is known by its id from then on.

        `flags` are llama-server's, as (flag, values). They win over the recipe from then on too.
        """
        entry = self._resolve(model)
        layer = self._flags_of(entry.id)
        if flags:
            with as_recipe_error(""):
                layer = self._preset_flags(entry.id).under(map_command_line(flags))
        entry = with_flags(entry, layer)
        self._flags = self._flags | {entry.id: layer}
        self._given_flags = self._given_flags | {entry.id: layer}
        return entry

    def flags_at_start(self, model_id: str) -> dict[str, str]:
        """The flag behind each key that the same command would set again, whatever is saved."""
        shared = self._preset_flags(model_id).under(self._shared_flags)
        sources = self._given_flags.get(model_id, shared).sources
        return {".".join(key): flag for key, flag in sources.items()}

    def share_flags(self, flags: Sequence[Flag]) -> tuple[str, ...]:
        """Sets them for every model that `resolve` was not given. Returns their warnings."""
        with as_recipe_error(""):
            self._shared_flags = map_command_line(flags)
            read_recipe({"checkpoint": "any/model"}, Path(), "any", self._shared_flags)
        return self._shared_flags.warnings

    def _resolve(self, model: str) -> Entry:
        """Without its flags."""
        recipes, broken = self._scan()
        recipes |= self._arguments
        entries = recipes if self._is_recipe(recipes, model) else self._with_discovered(recipes)[0]
        entry = by_id(entries, model)
        for fault in broken:
            is_meant = entry is None or entry.origin in ("bundled", "discovered")
            if fault.path.stem == model and is_meant:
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
            # A checkpoint's id is as it was typed, whatever its file is listed as.
            others = {name: each for name, each in entries.items() if each.source != "huggingface"}
            entry = by_alias(others, model, self._flags) or self._for_checkpoint(model)
        if entry.origin == "argument":
            earlier = self._arguments.setdefault(entry.id, entry)
            if earlier.recipe != entry.recipe:
                raise RecipeError(
                    f"{model} and {earlier.path or earlier.recipe.checkpoints.main} would both "
                    f"have the id {shown(entry.id)}. Give one a recipe with another model_name."
                )
        return entry

    def _for_checkpoint(self, model: str) -> Entry:
        if "/" not in model.replace("\\", "/") and not model.lower().endswith(".gguf"):
            raise UnknownModelError(f"{self._unknown(model)} A model can also be {FORMS}.")
        checkpoint = parsed(model)
        name = str(checkpoint) if "://" in model else model
        document: dict[str, object] = {"checkpoints": {"main": str(checkpoint)}}
        if isinstance(checkpoint, Path):
            if not os.path.exists(checkpoint):  # noqa: PTH110
                raise UnknownModelError(f"{checkpoint} does not exist.")
            name, document["recipe_options"] = model_id_of(checkpoint), {"mmproj_auto": True}
        with as_recipe_error(model):
            entry = read_recipe({"model_name": name, **document}, Path(), name)
        # Settings that were saved for this very checkpoint still hold.
        saved = self._scan()[0].get(entry.id)
        is_same = saved and saved.recipe.checkpoints.main == entry.recipe.checkpoints.main
        return saved if saved and is_same else entry

    def _meant(
        self, known: dict[str, Entry], name: str, *, answering: bool = False
    ) -> Entry | None:
        entry = by_id(known, name)
        # An alias may be the very name of a bundled recipe that the user never pulled.
        if entry is None or (answering and self._is_only_offered(entry)):
            return by_alias(known, name, self._flags) or entry
        return entry

    def _known(self, wanted: str | None = None, *, answering: bool = False) -> dict[str, Entry]:
        """All the models, or enough of them to tell which is `wanted`."""
        recipes, last, began = self._scan()[0] | self._arguments, self._listing, time.time()
        if self._is_recipe(recipes, wanted):
            return self._in_force(recipes)[0]
        inputs = recipes, self._flags, self._shared_flags, self._discovery.hidden()
        if wanted and last.is_fresh(inputs):
            # The last search will do if the name leads to a model that is still as it was found.
            other = (
                ANY_MODEL
                if answering and wanted in last.unknown
                else wanted.removesuffix(":latest")
            )
            entry = self._meant(last.entries, wanted, answering=answering)
            entry = entry or self._meant(last.entries, other)
            if entry and self.is_downloaded(entry.recipe) and last.is_true_of(entry):
                return last.entries
        entries = self._in_force(self._with_discovered(recipes)[0])[0]
        self._listing = Listing(inputs, entries, began, last.unknown)
        return entries

    def _in_force(self, entries: dict[str, Entry]) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
        """A later edit can set a recipe against its flags. Then only that recipe is broken."""
        broken = []
        for name, entry in list(entries.items()):
            try:
                entries[name] = with_flags(entry, self._flags_of(name))
            except RecipeError as error:
                broken.append(BrokenRecipe(entries.pop(name).path or Path(name), str(error)))
        return entries, broken

    def _is_recipe(self, recipes: dict[str, Entry], name: str | None) -> bool:
        """Then no discovered model can have the name."""
        return name in recipes and not self._is_only_offered(recipes[name])

    def _with_discovered(
        self, recipes: dict[str, Entry]
    ) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
        """Recipes come last, and win."""
        found, broken = self._discover(recipes)
        ids, recipes = {name.lower(): name for name in found}, dict(recipes)
        for entry in list(recipes.values()):
            if (name := ids.get(entry.id.lower())) and self._is_only_offered(entry):
                del recipes[entry.id]
            elif name:
                found.pop(name, None)
        return found | recipes, broken

    def _discover(self, recipes: dict[str, Entry]) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
        """No discovered model takes a name by which clients already reach a recipe."""
        names = [name for name, entry in recipes.items() if entry.origin != "bundled"]
        for name in list(names):
            names += recipes[name].recipe.aliases
        for layer in self._flags.values():
            names += layer.values.get(("aliases",)) or ()
        reserved = {f"{name}{tag}".lower() for name in names for tag in ("", ":latest")}
        return self._discovery.scan(reserved - {name.lower() for name in (*recipes, *self._flags)})

    def _is_only_offered(self, entry: Entry) -> bool:
        return entry.origin == "bundled" and not self.is_downloaded(entry.recipe)

    def _fetched_for(self, recipe: Recipe) -> list[Path]:
        """Of the files that it names, those that Foredraft has fetched or begun to."""
        names = named_checkpoints(recipe)
        paths = filter(None, map(self.locate_checkpoint, names))
        return [*filter(self.store.is_ours, paths), *self.unfinished(names)]

    def _flags_of(self, model_id: str) -> Layer:
        if model_id in self._flags:
            return self._flags[model_id]
        return self._preset_flags(model_id).under(self._shared_flags)

    def _preset_flags(self, model_id: str) -> Layer:
        return self.sources.preset.flags_of(model_id) if self.sources.preset else Layer()

    def _canonical(self, name: str) -> str:
        return self.default_name or name if name == "default" else name

    def _scan(self) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
        return scan(self._recipe_folders())

    def _recipe_folders(self) -> list[tuple[Origin, Path]]:
        folders: list[tuple[Origin, Path]] = [("bundled", bundled_folder("recipes"))]
        folders += [("folder", folder) for folder in self._folders if folder != self._user_folder]
        return [*folders, ("user", self._user_folder)]

    def _unknown(self, model_id: str) -> UnknownModelError:
        if hidden := self._discovery.hidden_as(model_id):
            hint = f"It was hidden, and `foredraft pull {hidden}` brings it back."
        elif close := nearest(model_id, self._known(), 0.6):
            hint = f"Did you mean {shown(close)}?"
        else:
            hint = "`foredraft list` shows the models."
        return UnknownModelError(f"The model {shown(model_id)} does not exist. {hint}")
