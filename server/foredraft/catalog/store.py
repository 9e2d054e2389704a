"""The model files on this machine. Nothing here touches the network."""

import os
from dataclasses import dataclass
from pathlib import Path

from foredraft.catalog.checkpoint import DEFAULT_QUANT, HubCheckpoint, is_gguf, parts
from foredraft.contracts.errors import DownloadError


@dataclass(frozen=True)
class LocalGguf:
    """`checkpoint` is how a recipe names it. `size` counts all the parts of a split file."""

    checkpoint: str
    path: Path
    size: int


def hub_cache_folder() -> Path:
    """Follows huggingface_hub's rule, which spares the HTTP process from importing it."""
    env = os.environ
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


@dataclass(frozen=True)
class Store:
    """Downloads lie in the Hugging Face cache; conversions, and the user's files, in `models`."""

    models: Path
    hub_cache: Path

    def locate(self, checkpoint: HubCheckpoint | Path) -> Path | None:
        if isinstance(checkpoint, Path):
            return checkpoint if _is_whole(checkpoint) else None
        if checkpoint.file is None and self.converted_path(checkpoint).is_file():
            return self.converted_path(checkpoint)
        for repo in checkpoint.repos:
            for snapshot in self._snapshots(repo):
                names = [path.relative_to(snapshot).as_posix() for path in _ggufs(snapshot)]
                try:
                    if selected := checkpoint.select(names):
                        return snapshot / selected[0]
                except DownloadError:
                    # An ambiguous name is reported by the fetch, which sees the whole repository.
                    return None
        return None

    def converted_path(self, checkpoint: HubCheckpoint) -> Path:
        name = checkpoint.repo.split("/")[1]
        file = f"{name}-{checkpoint.quant or DEFAULT_QUANT}.gguf"
        return self.models / "converted" / checkpoint.repo / file

    def repo_folder(self, repo: str) -> Path:
        return self.hub_cache / f"models--{repo.replace('/', '--')}"

    def ggufs(self, folders: tuple[Path, ...] = ()) -> list[LocalGguf]:
        names = {path: str(path) for folder in (self.models, *folders) for path in _ggufs(folder)}
        for path in (self.models / "converted").glob("*/*/*.gguf"):
            repo, prefix = f"{path.parent.parent.name}/{path.parent.name}", f"{path.parent.name}-"
            if path.stem.startswith(prefix):
                names[path] = f"{repo}:{path.stem.removeprefix(prefix)}"
        for folder in self.hub_cache.glob("models--*--*"):
            repo = folder.name.removeprefix("models--").replace("--", "/")
            for snapshot in reversed(self._snapshots(repo)):
                for path in _ggufs(snapshot):
                    names[path] = f"{repo}:{path.relative_to(snapshot).as_posix()}"
        found = {
            name: LocalGguf(name, path, sum(Path(part).stat().st_size for part in parts(str(path))))
            for path, name in names.items()
            if parts(path.name)[0] == path.name and _is_whole(path)
        }
        return [found[name] for name in sorted(found)]

    def _snapshots(self, repo: str) -> list[Path]:
        """Newest first. A repository's later commits do not undo an earlier download."""
        snapshots = (self.repo_folder(repo) / "snapshots").glob("*/")
        return sorted(snapshots, key=lambda path: path.stat().st_mtime, reverse=True)


def _ggufs(folder: Path) -> list[Path]:
    found = []
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(root, name) for name in files if is_gguf(name) and name[0] != "."]
    return [path for path in found if path.is_file()]


def _is_whole(path: Path) -> bool:
    # Unlike Path.is_file, this does not raise for a name that is too long.
    return all(os.path.isfile(part) for part in parts(str(path)))  # noqa: PTH113
