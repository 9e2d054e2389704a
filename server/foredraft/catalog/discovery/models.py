"""Gives each model that was found a name of its own and a recipe, unless the user has hidden it."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from foredraft.catalog.checkpoint import absolute_path
from foredraft.catalog.discovery import folders
from foredraft.catalog.discovery.folders import Found
from foredraft.catalog.discovery.ollama import ollama_models
from foredraft.catalog.files.store import Store
from foredraft.catalog.formats.llamacpp_config import Preset, read_preset
from foredraft.catalog.recipe_folders import BrokenRecipe
from foredraft.catalog.recipe_reader import Entry, read_recipe
from foredraft.catalog.validation import FieldError
from foredraft.contracts.errors import RecipeError
from foredraft.contracts.gguf_header import parts
from foredraft.platform.atomic import write_atomically

_HIDDEN_VERSION = 1
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Sources:
    """Where to look, beside Foredraft's own folder."""

    other_programs: bool = True
    models_dir: Path | None = None
    preset: Preset | None = None

    @classmethod
    def read(
        cls, no_discovery: bool = False, models_dir: str | None = None, preset: str | None = None
    ) -> "Sources":
        """What is not given comes from the environment."""
        env = os.environ
        is_off = env.get("FOREDRAFT_NO_DISCOVERY", "").lower() in ("1", "true", "yes", "on")
        folder, file = (
            absolute_path(named, Path()) if (named := given or env.get(variable)) else None
            for given, variable in (
                (models_dir, "FOREDRAFT_MODELS_DIR"),
                (preset, "FOREDRAFT_MODELS_PRESET"),
            )
        )
        if folder and not folder.is_dir():
            raise RecipeError(f"--models-dir {folder} is not a folder.")
        return cls(not (no_discovery or is_off), folder, read_preset(file) if file else None)


@dataclass(frozen=True)
class Discovery:
    home: Path
    store: Store
    sources: Sources

    def scan(self, reserved: Collection[str]) -> tuple[dict[str, Entry], list[BrokenRecipe]]:
        """A name that is `reserved`, in lower case, or already taken gets its source before it."""
        entries: dict[str, Entry] = {}
        broken, taken, everything = [], set(reserved), list(self._found())
        given = {each.name.lower() for each in everything if isinstance(each, Found)}
        for found in everything:
            if isinstance(found, BrokenRecipe):
                broken.append(found)
                continue
            digest = hashlib.sha256(os.fsencode(str(found.path))).hexdigest()[:8]
            qualified = f"{found.source}/{found.name}"
            names = (found.name, qualified, f"{qualified}-{digest}")
            name = next((name for name in names if name.lower() not in taken), names[-1])
            taken.add(name.lower())
            aliases = tuple(alias for alias in found.aliases if alias.lower() not in given)
            try:
                entries[name] = _entry(replace(found, aliases=aliases), name)
            except FieldError as fault:
                broken.append(BrokenRecipe(found.path or Path(name), f"{name}: {fault}"))
        hidden = self.hidden()
        shown = {k: v for k, v in entries.items() if hidden.get(k) != v.recipe.checkpoints.main}
        return shown, broken

    def hidden(self) -> dict[str, str]:
        """Each name's checkpoint. Another file of that name is not hidden."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            document = json.loads(self._hidden_file.read_bytes())
            if document["version"] == _HIDDEN_VERSION:
                return dict(document["models"])
        return {}

    def hidden_as(self, name: str) -> str | None:
        spellings = (name.lower(), f"{name.lower()}:latest")
        return next((each for each in self.hidden() if each.lower() in spellings), None)

    def set_hidden(self, models: dict[str, str]) -> None:
        document = {"version": _HIDDEN_VERSION, "models": models}
        try:
            write_atomically(self._hidden_file, json.dumps(document, indent=2).encode())
        except OSError as error:
            raise RecipeError(f"{self._hidden_file} cannot be saved: {error.strerror}.") from error

    @property
    def _hidden_file(self) -> Path:
        return self.home / "hidden.json"

    def _found(self) -> Iterator[Found | BrokenRecipe]:
        """In the order in which they get their names."""
        sources, others = self.sources, self.sources.other_programs
        searches: list[Iterable[Found | BrokenRecipe]] = [
            folders.models_dir(sources.models_dir) if sources.models_dir else (),
            folders.own_folder(self.store),
            folders.hub_cache(self.store, "huggingface", ours_only=not others),
        ]
        if others:
            searches += [ollama_models(), folders.lm_studio(), folders.llama_cpp_cache(self.store)]
        found: list[Found | BrokenRecipe] = []
        for search in searches:
            try:
                found.extend(search)
            except OSError as error:
                place = Path(error.filename or "")
                found.append(BrokenRecipe(place, f"Cannot read {place}: {error.strerror}."))
        sections = sources.preset.sections if sources.preset else {}
        names = {each.name.lower() for each in found if isinstance(each, Found)}
        for name, section in sections.items():
            if section.model or ("/" in name and name.lower() not in names):
                yield Found("preset", name, None, section.model or name)
        replaced = {name.lower() for name, section in sections.items() if section.model}
        for each in found:
            if not (isinstance(each, Found) and each.name.lower() in replaced):
                yield each


def _entry(found: Found, name: str) -> Entry:
    usable = (each for each in found.aliases if len(each) <= _LONGEST_NAME and each.isprintable())
    document: dict[str, Any] = {
        "model_name": name,
        "checkpoints": {"main": found.checkpoint or str(found.path)},
        **found.settings,
    }
    if aliases := [each for each in usable if each not in (name, "*", "default")]:
        document["aliases"] = list(dict.fromkeys(aliases))
    if found.projector:
        document["checkpoints"]["mmproj"] = str(found.projector)
    elif found.source != "ollama":
        document["recipe_options"] = {"mmproj_auto": True}
    entry, size = _read(json.dumps(document)), None
    with suppress(OSError):
        if found.path:
            size = sum(Path(part).stat().st_size for part in parts(str(found.path))) / 1e9
    return replace(
        entry,
        recipe=entry.recipe.model_copy(update={"dropped": found.dropped}),
        origin="discovered",
        source=found.source,
        warnings=found.warnings,
        size_gb=size,
    )


@lru_cache(maxsize=4096)
def _read(document: str) -> Entry:
    return read_recipe(json.loads(document), Path(), "")
