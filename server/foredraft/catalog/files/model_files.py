"""The files that a recipe runs from: finds them, fetches them, and makes the `ModelSpec`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from foredraft.catalog.checkpoint import HEADS, PROJECTOR, HubCheckpoint, parse_checkpoint
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.catalog.files.store import Store, hub_cache_folder
from foredraft.catalog.progress import OnProgress
from foredraft.children.child import run_in_child
from foredraft.children.protocol import Limits
from foredraft.contracts.cache_folder import head_start_file
from foredraft.contracts.errors import DownloadError, UnknownModelError
from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import LoraAdapter, ModelSpec
from foredraft.contracts.recipe import Recipe

_WITHOUT = {"draft": "speculation runs without it", "projector": "images are refused"}


def parsed(checkpoint: str) -> HubCheckpoint | Path:
    try:
        return parse_checkpoint(checkpoint)
    except ValueError as error:
        raise UnknownModelError(str(error)) from None


def named_checkpoints(recipe: Recipe) -> list[str]:
    """All that the recipe names, whether or not it would load them."""
    return _checkpoints(recipe, recipe.speculative_config.draft_model)


def running_draft(recipe: Recipe) -> str | None:
    """None also for a draft model that is attached, but that no chosen drafter runs."""
    config = recipe.speculative_config
    return config.draft_model if config.needs_weights or "auto" in config.spec_types else None


def running_checkpoints(recipe: Recipe) -> list[str]:
    return _checkpoints(recipe, running_draft(recipe))


class ModelFiles:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.store = Store(home / "models", hub_cache_folder())

    @property
    def cache_folder(self) -> Path:
        return self.home / "kv-cache"

    def locate_checkpoint(self, checkpoint: str) -> Path | None:
        return self.store.locate(parsed(checkpoint))

    def fetch_checkpoint(self, checkpoint: str, on_progress: OnProgress | None = None) -> Path:
        source = parsed(checkpoint)
        path: Any = self.store.locate(source) or source
        if isinstance(path, HubCheckpoint):
            # In a child process, so that a conversion's memory all comes back.
            path = run_in_child(
                f"fetched {source}",
                "foredraft.catalog.fetch_job:run",
                source,
                self.store,
                limits=Limits(),
                on_message=on_progress or (lambda _: None),
                fails_as=DownloadError,
            )
        read_model_header(path)
        return Path(path)

    def is_downloaded(self, recipe: Recipe) -> bool:
        """Whether it can load. It may still lack a draft that `auto` would use."""
        return all(map(self.locate_checkpoint, _required(recipe)))

    def lacks_downloads(self, recipe: Recipe) -> bool:
        """Whether `fetch` might use the network."""
        sources = map(parsed, self.checkpoints(recipe))
        return any(isinstance(e, HubCheckpoint) and not self.store.locate(e) for e in sources)

    def missing_files(self, recipe: Recipe) -> list[str]:
        """Those that the recipe names by path, so that no download can bring them back."""
        paths = [name for name in running_checkpoints(recipe) if isinstance(parsed(name), Path)]
        return [name for name in paths if self.locate_checkpoint(name) is None]

    def locate(self, recipe: Recipe, *, brief: bool = False) -> ModelSpec | None:
        """None unless it can load. Never touches the network.

        The spec's recipe has the GGUF's own defaults where this one is silent. A `brief`
        one is quick, and good only for a listing.
        """
        found = {name: self.locate_checkpoint(name) for name in _required(recipe)}
        paths = {name: path for name, path in found.items() if path is not None}
        return self._spec(recipe, paths, {}, brief) if len(paths) == len(found) else None

    def fetch(self, recipe: Recipe, on_progress: OnProgress | None = None) -> ModelSpec:
        """Blocks while it downloads what is missing. An exception from `on_progress` cancels."""
        paths = {name: self.fetch_checkpoint(name, on_progress) for name in _required(recipe)}
        failures = {}
        for name in self.optional(recipe, paths[recipe.checkpoints.main]).values():
            if isinstance(parsed(name), HubCheckpoint) or self.locate_checkpoint(name):
                try:
                    self.fetch_checkpoint(name, on_progress)
                except DownloadError as error:
                    failures[name] = str(error)
        return self._spec(recipe, paths, failures)

    def optional(self, recipe: Recipe, main: Path, brief: bool = False) -> dict[str, str]:
        """The draft and the projector that the model would use, and can run without."""
        config, wanted = recipe.speculative_config, {}
        is_auto = "auto" in config.spec_types
        if config.draft_model is None:
            kinds = [kind for kind in HEADS if is_auto or f"draft-{kind}" in config.spec_types]
            head = self.store.companion(main, kinds)
            if head and not facts_of(main, brief=brief).has_mtp_layers:
                wanted["draft"] = str(head)
        elif is_auto and not config.needs_weights:
            wanted["draft"] = config.draft_model
        looks = recipe.checkpoints.mmproj is None and recipe.recipe_options.mmproj_auto
        if looks and (projector := self.store.companion(main, [PROJECTOR])):
            wanted["projector"] = str(projector)
        return wanted

    def checkpoints(self, recipe: Recipe) -> list[str]:
        """Those that it names, and the heads and projectors that came with its model."""
        names = named_checkpoints(recipe)
        for main in self.store.candidates(parsed(recipe.checkpoints.main)):
            names += self.optional(recipe, main, brief=True).values()
        return names

    def unfinished(self, checkpoints: Iterable[str]) -> list[Path]:
        """What was fetched for those of them that are not whole."""
        sources = (each for each in map(parsed, checkpoints) if isinstance(each, HubCheckpoint))
        return self.store.with_blobs([f for each in sources for f in self.store.unfinished(each)])

    def _spec(
        self, recipe: Recipe, paths: dict[str, Path], failures: dict[str, str], brief: bool = False
    ) -> ModelSpec:
        main = paths[recipe.checkpoints.main]
        defaults = facts_of(main, brief=brief)
        notes = [*recipe.dropped, *defaults.dropped]
        notes += [
            f"{name} is gone, so its repository's newest copy is used: {path}."
            for name, path in paths.items()
            if (named := Path(name)).is_absolute() and named != path and named.name == path.name
        ]
        extras = {
            "draft": paths.get(_required_draft(recipe) or ""),
            "projector": paths.get(recipe.checkpoints.mmproj or ""),
        }
        for role, name in self.optional(recipe, main, brief).items():
            extras[role] = self.locate_checkpoint(name)
            if extras[role] is None:
                why = failures.get(name) or _advice(recipe, name)
                notes.append(f"The {role} {name} is not on disk, so {_WITHOUT[role]}. {why}")
        return ModelSpec(
            defaults.under(recipe),
            main,
            draft_path=extras["draft"],
            tuning_folder=self.home / "tuning",
            mmproj_path=extras["projector"],
            lora=tuple(LoraAdapter(paths[a.path], a.scale) for a in recipe.recipe_options.lora),
            notes=tuple(notes),
            cache_folder=self.cache_folder,
            head_start=head_start_file(self.home, main),
        )


def _advice(recipe: Recipe, checkpoint: str) -> str:
    if isinstance(parsed(checkpoint), Path):
        return "Put it back, or take it out of the recipe."
    return f"Run `foredraft pull {recipe.model_name}`."


def _required_draft(recipe: Recipe) -> str | None:
    config = recipe.speculative_config
    return config.draft_model if config.needs_weights else None


def _required(recipe: Recipe) -> list[str]:
    return _checkpoints(recipe, _required_draft(recipe))


def _checkpoints(recipe: Recipe, draft: str | None) -> list[str]:
    adapters = (adapter.path for adapter in recipe.recipe_options.lora)
    return [recipe.checkpoints.main, *filter(None, (draft, recipe.checkpoints.mmproj)), *adapters]
