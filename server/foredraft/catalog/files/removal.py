"""Removes a recipe, and the files that Foredraft fetched for it alone."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from foredraft.catalog.checkpoint import HubCheckpoint
from foredraft.catalog.files.model_files import ModelFiles, named_checkpoints, parsed
from foredraft.catalog.recipe_folders import BrokenRecipe
from foredraft.catalog.recipe_reader import Entry
from foredraft.contracts.cache_folder import conversations_folder, head_start_file
from foredraft.contracts.errors import InvalidRequestError, RecipeError
from foredraft.contracts.gguf_header import parts
from foredraft.contracts.recipe import Recipe


@dataclass(frozen=True)
class Removal:
    id: str
    # The recipe's file comes last, so that a removal which stops halfway can be run again.
    deleted: tuple[Path, ...]
    # In bytes.
    size: int
    # A sentence for each file that stays.
    kept: tuple[str, ...]


def plan_removal(
    entry: Entry, others: Sequence[Entry], broken: Sequence[BrokenRecipe], files: ModelFiles
) -> Removal:
    if entry.origin == "folder":
        raise InvalidRequestError(
            f"{entry.id} comes from a --recipes folder, which Foredraft never changes. "
            f"Delete {entry.path} yourself.",
            "model_name",
        )
    users = {path.resolve(): other.id for other in others for path in _in_use(other.recipe, files)}
    deleted, kept = [], []
    for path, source in _in_use(entry.recipe, files).items():
        if isinstance(source, Path) or not files.store.is_ours(path):
            kept.append(f"{path} stays, since Foredraft has no record of fetching it.")
        elif user := users.get(path.resolve()) or _mentioning(source, path, broken):
            kept.append(f"{path} stays, since {user} uses it too.")
        else:
            deleted += [Path(part) for part in parts(str(path))]
    deleted += [start for path in deleted if (start := head_start_file(files.home, path)).exists()]
    awaited = {repo for other in others for repo in _awaited(other.recipe, files)}
    for repo in sorted(_awaited(entry.recipe, files) - awaited):
        deleted += files.store.cut_downloads(repo)
    deleted += files.store.spent_sources(deleted)
    deleted += files.store.blobs_only_of(deleted)
    saved = _conversations(entry.recipe, files)
    if saved and saved.is_dir() and all(_conversations(o.recipe, files) != saved for o in others):
        deleted.insert(0, saved)
    if entry.path is not None and entry.origin == "user":
        deleted.append(entry.path)
    elif entry.path is not None and entry.origin == "argument":
        kept.append(f"{entry.path} stays, since it is your own file.")
    return Removal(entry.id, tuple(deleted), sum(map(_size, deleted)), tuple(kept))


def carry_out(removal: Removal) -> None:
    for path in removal.deleted:
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise RecipeError(f"{path} cannot be deleted: {error.strerror}.") from error


def _size(path: Path) -> int:
    with suppress(OSError):
        if not path.is_symlink():
            return sum(map(_size, path.iterdir())) if path.is_dir() else path.stat().st_size
    return 0


def _conversations(recipe: Recipe, files: ModelFiles) -> Path | None:
    """They hold prompts, so they go also where the model's file stays, or is already gone."""
    source = parsed(recipe.checkpoints.main)
    main = source if isinstance(source, Path) else files.store.locate(source)
    return conversations_folder(files.cache_folder, main) if main else None


def _in_use(recipe: Recipe, files: ModelFiles) -> dict[Path, HubCheckpoint | Path]:
    names = named_checkpoints(recipe)
    if main := files.locate_checkpoint(recipe.checkpoints.main):
        names += files.optional(recipe, main).values()
    return {path: parsed(name) for name in names if (path := files.locate_checkpoint(name))}


def _awaited(recipe: Recipe, files: ModelFiles) -> set[str]:
    """The repositories from which it still lacks a file."""
    missing = [
        parsed(name) for name in named_checkpoints(recipe) if not files.locate_checkpoint(name)
    ]
    return {repo for each in missing if isinstance(each, HubCheckpoint) for repo in each.repos}


def _mentioning(source: HubCheckpoint, path: Path, broken: Iterable[BrokenRecipe]) -> str | None:
    """A recipe with a typo in it will want its model again once it is mended."""
    for fault in broken:
        with suppress(OSError):
            text = fault.path.read_bytes() if fault.path.is_file() else b""
            if source.repo.encode() in text or os.fsencode(path.name) in text:
                return str(fault.path)
    return None
