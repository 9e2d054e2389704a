"""Removes a recipe, and the files that Foredraft fetched for it alone."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.catalog.checkpoint import HubCheckpoint
from foredraft.catalog.files.model_files import ModelFiles, parsed
from foredraft.catalog.recipe_folders import BrokenRecipe
from foredraft.catalog.recipe_reader import FETCHED, Entry
from foredraft.contracts.cache_folder import (
    cache_files,
    clear_folder,
    conversations_folder,
    head_start_file,
)
from foredraft.contracts.errors import InvalidRequestError, RecipeError
from foredraft.contracts.gguf_header import parts
from foredraft.contracts.recipe import Recipe


@dataclass(frozen=True)
class Removal:
    id: str
    # A file comes after all that is found through it, so a removal that stops can be run again.
    deleted: tuple[Path, ...]
    # In bytes.
    size: int
    # A sentence for each file that stays.
    kept: tuple[str, ...]
    # Among `deleted`. It may hold other programs' files, which stay.
    cache_folder: Path | None = None
    # The checkpoint of a discovered model that is only hidden.
    hidden: str | None = None


def plan_removal(
    entry: Entry,
    found: Entry | None,
    others: Sequence[Entry],
    broken: Sequence[BrokenRecipe],
    files: ModelFiles,
) -> Removal:
    """`found` is the discovered model of that id: the entry itself, or one that it stands over."""
    main = files.locate_checkpoint(entry.recipe.checkpoints.main)
    is_ours = entry.source in FETCHED and (main is None or files.store.is_ours(main))
    if entry.origin == "discovered" and not is_ours:
        kept = f"{main} stays, since Foredraft has no record of fetching it."
        removal = Removal(entry.id, (), 0, (kept,) if main else ())
    else:
        removal = _plan(entry, others, broken, files)
    if found is None or files.locate_checkpoint(found.recipe.checkpoints.main) != main:
        return removal
    comes_back = found.source not in FETCHED or (main and main not in removal.deleted)
    return replace(removal, hidden=found.recipe.checkpoints.main) if comes_back else removal


def _plan(
    entry: Entry, others: Sequence[Entry], broken: Sequence[BrokenRecipe], files: ModelFiles
) -> Removal:
    if entry.origin == "folder":
        raise InvalidRequestError(
            f"{entry.id} comes from a --recipes folder, which Foredraft never changes. "
            f"Delete {entry.path} yourself.",
            "model_name",
        )
    others = [other for other in others if _holds_files(other, entry, files)]
    users = {path.resolve(): other.id for other in others for path in _files(other.recipe, files)}
    models, kept = list[Path](), []
    for path, source in _files(entry.recipe, files).items():
        present = [Path(part) for part in parts(str(path)) if os.path.lexists(part)]
        if not present:
            continue
        is_by_path = isinstance(source, Path) and not files.store.is_upload(path)
        if is_by_path or not all(map(files.store.is_ours, present)):
            kept.append(f"{path} stays, since Foredraft has no record of fetching it.")
        elif user := users.get(path.resolve()) or _mentioning(source, path, broken):
            kept.append(f"{path} stays, since {user} uses it too.")
        else:
            models += present
    deleted = [start for path in models if (start := head_start_file(files.home, path)).exists()]
    deleted += files.store.with_blobs(_leftovers(entry, others, models, files) + models)
    if entry.path is not None and entry.origin == "user":
        deleted.append(entry.path)
    elif entry.path is not None and entry.origin == "argument":
        kept.append(f"{entry.path} stays, since it is your own file.")
    size, cache = sum(map(size_of, deleted)), _cache_folder(entry.recipe, files)
    if not (cache and cache.is_dir()) or any(
        _cache_folder(other.recipe, files) == cache for other in others
    ):
        return Removal(entry.id, tuple(deleted), size, tuple(kept))
    size += sum(file.size for file in cache_files(cache))
    return Removal(entry.id, (cache, *deleted), size, tuple(kept), cache)


def carry_out(removal: Removal) -> None:
    for path in removal.deleted:
        try:
            if path == removal.cache_folder:
                clear_folder(path)
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise RecipeError(f"{path} cannot be deleted: {error.strerror}.") from error


def _holds_files(other: Entry, removed: Entry, files: ModelFiles) -> bool:
    """Bundled recipes cannot be deleted, so two of them would hold each other's files for good."""
    main = other.recipe.checkpoints.main
    if other.origin == "discovered":
        # It may be nothing but the removed recipe's own file.
        return files.locate_checkpoint(main) not in _files(removed.recipe, files)
    if other.origin != "bundled":
        return True
    is_variant = removed.origin == "bundled" and main == removed.recipe.checkpoints.main
    return not is_variant and files.locate_checkpoint(main) is not None


def _leftovers(
    entry: Entry, others: Sequence[Entry], models: Sequence[Path], files: ModelFiles
) -> list[Path]:
    """Unfinished downloads, and the safetensors of a repository that keeps no conversion."""
    store, found = files.store, []
    unwanted = _awaited(entry.recipe, files).difference(
        *(_awaited(other.recipe, files) for other in others)
    )
    for repo in sorted(_repos(files.checkpoints(entry.recipe))):
        if repo in unwanted:
            found += store.partial_downloads(repo)
        conversions = set(store.conversions(repo))
        if conversions <= set(models) and (conversions or repo in unwanted):
            found += store.conversion_inputs(repo)
    return found


def size_of(path: Path) -> int:
    with suppress(OSError):
        if not path.is_symlink():
            return sum(map(size_of, path.iterdir())) if path.is_dir() else path.stat().st_size
    return 0


def _cache_folder(recipe: Recipe, files: ModelFiles) -> Path | None:
    """It holds prompts, so it goes also where the model's file stays, or is already gone."""
    source = parsed(recipe.checkpoints.main)
    main = files.store.locate(source) or (source if isinstance(source, Path) else None)
    return conversations_folder(files.cache_folder, main) if main else None


def _files(recipe: Recipe, files: ModelFiles) -> dict[Path, HubCheckpoint | Path]:
    sources = map(parsed, files.checkpoints(recipe))
    return {path: source for source in sources for path in files.store.candidates(source)}


def _awaited(recipe: Recipe, files: ModelFiles) -> set[str]:
    """The repositories from which it still lacks a file."""
    return _repos(name for name in files.checkpoints(recipe) if not files.locate_checkpoint(name))


def _repos(checkpoints: Iterable[str]) -> set[str]:
    sources = map(parsed, checkpoints)
    return {repo for each in sources if isinstance(each, HubCheckpoint) for repo in each.repos}


def _mentioning(
    source: HubCheckpoint | Path, path: Path, broken: Iterable[BrokenRecipe]
) -> str | None:
    """A recipe with a typo in it will want its model again once it is mended."""
    names = [path.name, *([source.repo] if isinstance(source, HubCheckpoint) else [])]
    for fault in broken:
        with suppress(OSError):
            text = fault.path.read_bytes() if fault.path.is_file() else b""
            if any(os.fsencode(name) in text for name in names):
                return str(fault.path)
    return None
