"""Folders of GGUFs: Foredraft's own, llama-server's, LM Studio's and the Hugging Face cache."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import platformdirs

from foredraft.catalog.checkpoint import (
    PROJECTOR,
    HubCheckpoint,
    absolute_path,
    closest_companion,
    companion_kind,
    model_id_of,
    quantization_of,
)
from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.catalog.files.local import find_ggufs, is_whole
from foredraft.catalog.files.manifests import MISSHAPEN
from foredraft.catalog.files.store import UPLOAD, Store
from foredraft.catalog.recipe_reader import Source
from foredraft.contracts.errors import DownloadError
from foredraft.contracts.gguf_header import parts

_BAD_JSON = (OSError, *MISSHAPEN)


@dataclass(frozen=True)
class Found:
    """A model as its owner keeps it."""

    source: Source
    name: str
    # None while it is not on disk.
    path: Path | None
    # Absent: the path.
    checkpoint: str | None = None
    aliases: tuple[str, ...] = ()
    projector: Path | None = None
    # Its recipe's other keys.
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # The warnings about settings that would have changed the answer.
    dropped: tuple[str, ...] = ()


def own_folder(store: Store) -> Iterator[Found]:
    converted = store.conversions_by_name()
    for name, path in converted.items():
        yield Found("huggingface", name, path, name, (f"hf.co/{name}",))
    for path in _models(find_ggufs(store.models)):
        if path not in converted.values():
            yield Found("foredraft", model_id_of(path), path)
    # Whatever an upload holds, and even if a kill cut it short, it must be there to be removed.
    for path in sorted(store.uploads.glob("*")):
        if match := UPLOAD.match(path.name):
            yield Found("upload", f"upload-{match[1][:12]}{'-partial' * bool(match[2])}", path)


def models_dir(folder: Path) -> Iterator[Found]:
    """As llama-server names them: a file by its stem, and a subfolder's model by the subfolder."""
    for parent, (models, projectors) in _by_folder(folder).items():
        for path in models:
            if parent == folder or len(models) > 1:
                yield Found("models-dir", model_id_of(path), path)
            else:
                yield Found("models-dir", parent.name, path, projector=_closest(path, projectors))


def lm_studio() -> Iterator[Found]:
    """It keeps PUBLISHER/REPOSITORY/FILE, and calls that `repository` or `repository@quant`."""
    for folder in _lm_studio_folders():
        for parent, (models, projectors) in _by_folder(folder).items():
            steps = parent.relative_to(folder).parts
            for path in models:
                stem = model_id_of(path)
                key = re.sub(r"[-_.]gguf$", "", (steps[1] if len(steps) > 1 else stem).lower())
                variant = f"{key}@{(quantization_of(path.name) or stem).lower()}"
                aliases = [key, variant, stem, path.relative_to(folder).as_posix()]
                aliases += ["/".join(steps[:2]), f"{steps[0]}/{key}"] if steps else []
                name = key if len(models) == 1 and len(steps) < 3 else variant
                projector = _closest(path, projectors)
                yield Found("lmstudio", name, path, None, tuple(aliases), projector)


def hub_cache(store: Store, source: Source, *, ours_only: bool = False) -> Iterator[Found]:
    """Named ORG/REPO:QUANT, as llama-server lists them. Our unfinished downloads are among them."""
    for repo, files in store.hub_files().items():
        models = {
            name: path
            for name, path in files.items()
            if parts(name)[0] == name and not companion_kind(name)
        }
        tags = Counter(map(quantization_of, models))
        for file, path in models.items():
            exact = HubCheckpoint(repo, file=file)
            if is_whole(path):
                if not _models([path]) or (ours_only and not store.is_ours(path)):
                    continue
            elif source != "huggingface" or not store.unfinished(exact):
                continue
            tag = quantization_of(file)
            short = HubCheckpoint(repo, quant=tag) if tag and tags[tag] == 1 else exact
            loose = [replace(short, quant=tag.removeprefix("UD-"))] if tag and short.quant else []
            loose += [HubCheckpoint(repo)] if len(models) == 1 else []
            # Where the repository's files are known, a loose name may mean one that is not here.
            is_foreign = is_whole(path) and not store.is_ours(path)
            loose = [each for each in loose if is_foreign or store.locate(each) == path]
            names = [str(exact), f"hf.co/{short}", *map(str, loose)]
            checkpoint = None
            if source == "huggingface":
                checkpoint = str(short if _selects(short, file, files) else exact)
            yield Found(source, str(short), path, checkpoint, tuple(names))
        if source == "huggingface" and not models and store.unfinished(HubCheckpoint(repo)):
            yield Found(source, repo, None, repo)


def llama_cpp_cache(store: Store) -> Iterator[Found]:
    """It shares the Hugging Face cache now, and kept ORG_REPO_FILE beside a manifest before."""
    named = os.environ.get("LLAMA_CACHE")
    usual = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    folder = absolute_path(named, Path()) if named else usual
    if folder != store.hub_cache:
        yield from hub_cache(Store(store.models, folder), "llama.cpp")
    models = _models(find_ggufs(folder, depth=0))
    for manifest in sorted(folder.glob("manifest=*=*=*.json")) if models else ():
        with suppress(*_BAD_JSON):
            _, owner, repo, tag = manifest.stem.split("=", 3)
            document = json.loads(manifest.read_bytes())
            model, projector = (
                folder / f"{owner}/{repo}/{file['rfilename']}".replace("/", "_")
                if (file := document.get(key))
                else None
                for key in ("ggufFile", "mmprojFile")
            )
            if model in models:
                models.remove(model)
                name = f"{owner}/{repo}:{tag}".removesuffix(":latest")
                projector = projector if projector and is_whole(projector) else None
                yield Found("llama.cpp", name, model, projector=projector)
    for path in models:
        yield Found("llama.cpp", model_id_of(path), path)


def _lm_studio_folders() -> list[Path]:
    user = Path("~").expanduser()
    homes = [user / ".lmstudio", user / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((user / ".lmstudio-home-pointer").read_text("utf-8-sig").strip()))
    folders = []
    for home in filter(Path.is_absolute, homes):
        with suppress(*_BAD_JSON):
            chosen = json.loads((home / "settings.json").read_bytes())["downloadsFolder"]
            folders += [absolute_path(chosen, home)] if chosen else []
        folders.append(home / "models")
    return list({os.path.realpath(folder): folder for folder in folders}.values())


def _models(files: list[Path]) -> list[Path]:
    """One that cannot be read is kept, so that a request for it says why."""
    return [
        path
        for path in files
        if parts(path.name)[0] == path.name
        and companion_kind(path.name) not in (PROJECTOR, "imatrix")
        and facts_of(path, brief=True).kind in ("model", "unreadable")
        and is_whole(path)
    ]


def _by_folder(root: Path) -> dict[Path, tuple[list[Path], list[Path]]]:
    """Each folder's models and projectors."""
    files = defaultdict(list)
    for path in find_ggufs(root):
        files[path.parent].append(path)
    return {
        folder: (_models(paths), [path for path in paths if PROJECTOR in path.name.lower()])
        for folder, paths in files.items()
    }


def _closest(model: Path, projectors: list[Path]) -> Path | None:
    name = closest_companion(model.name, PROJECTOR, [path.name for path in projectors])
    return model.with_name(name) if name else None


def _selects(checkpoint: HubCheckpoint, file: str, files: dict[str, Path]) -> bool:
    with suppress(DownloadError):
        return checkpoint.select({*files, *parts(file)}, is_complete=False)[:1] == [file]
    return False
