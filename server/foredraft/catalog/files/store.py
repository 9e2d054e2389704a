"""The model files on this machine. Nothing here touches the network."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.catalog.checkpoint import HubCheckpoint, is_gguf
from foredraft.catalog.files.companions import companion_of
from foredraft.catalog.files.receipts import Receipt, read_receipt
from foredraft.contracts.errors import DownloadError
from foredraft.contracts.gguf_header import parts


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
                published = self._receipt(snapshot).published
                try:
                    names = published or _sizes(snapshot)
                    selected = checkpoint.select(names, is_complete=bool(published))
                    if selected and _is_whole(snapshot / selected[0]):
                        return snapshot / selected[0]
                except DownloadError:
                    # An ambiguous name is reported by the fetch, which sees the whole repository.
                    return None
        return None

    def converted_path(self, checkpoint: HubCheckpoint) -> Path:
        name = checkpoint.repo.split("/")[1]
        file = f"{name}-{checkpoint.converted_quant}.gguf"
        return self.models / "converted" / checkpoint.repo / file

    def repo_folder(self, repo: str) -> Path:
        return self.hub_cache / f"models--{repo.replace('/', '--')}"

    def receipt_path(self, snapshot: Path) -> Path:
        return self.models / ".receipts" / snapshot.parent.parent.name / f"{snapshot.name}.json"

    def companion(self, model: Path, kinds: Sequence[str]) -> HubCheckpoint | None:
        """What was published beside a downloaded model, whether or not it is on disk."""
        if (snapshot := self._snapshot_of(model)) is None:
            return None
        sizes = self._receipt(snapshot).published or _sizes(snapshot)
        name = companion_of(model.relative_to(snapshot).as_posix(), kinds, sizes)
        return HubCheckpoint(_repo_of(snapshot.parent.parent), file=name) if name else None

    def is_ours(self, path: Path) -> bool:
        """Whether Foredraft converted or downloaded every part of it."""
        if (snapshot := self._snapshot_of(path)) is None:
            return path.is_relative_to(self.models / "converted") and not path.is_symlink()
        return set(map(Path, parts(str(path)))) <= set(self._downloaded(snapshot))

    def spent_sources(self, deleted: Sequence[Path]) -> list[Path]:
        """What was downloaded to make conversions, for each repository whose last one goes."""
        converted = self.models / "converted"
        folders = {path.parent for path in deleted if path.is_relative_to(converted)}
        return [
            source
            for folder in sorted(folders)
            if set(_ggufs(folder)) <= set(deleted)
            for snapshot in self._snapshots(folder.relative_to(converted).as_posix())
            for source in self._downloaded(snapshot)
            if not is_gguf(source.name)
        ]

    def cut_downloads(self, repo: str) -> list[Path]:
        return sorted((self.repo_folder(repo) / "blobs").glob("*.partial"))

    def blobs_only_of(self, links: Sequence[Path]) -> list[Path]:
        """The cache keeps a file's bytes in a blob, which several commits may link to."""
        blobs = []
        for link in links:
            if (snapshot := self._snapshot_of(link)) is None or not link.is_symlink():
                continue
            blob, others = link.resolve(), set(snapshot.parent.rglob("*")) - set(links)
            is_blob = blob.parent == (snapshot.parent.parent / "blobs").resolve()
            if is_blob and all(other.resolve() != blob for other in others):
                blobs.append(blob)
        return list(dict.fromkeys(blobs))

    def ggufs(self, folders: tuple[Path, ...] = ()) -> list[LocalGguf]:
        names = {path: str(path) for folder in (self.models, *folders) for path in _ggufs(folder)}
        for path in (self.models / "converted").glob("*/*/*.gguf"):
            repo, prefix = f"{path.parent.parent.name}/{path.parent.name}", f"{path.parent.name}-"
            if path.stem.startswith(prefix):
                names[path] = f"{repo}:{path.stem.removeprefix(prefix)}"
        for folder in self.hub_cache.glob("models--*--*"):
            repo = _repo_of(folder)
            for snapshot in reversed(self._snapshots(repo)):
                for path in _ggufs(snapshot):
                    names[path] = f"{repo}:{path.relative_to(snapshot).as_posix()}"
        found = {
            name: LocalGguf(name, path, sum(Path(part).stat().st_size for part in parts(str(path))))
            for path, name in names.items()
            if parts(path.name)[0] == path.name and _is_whole(path)
        }
        return [found[name] for name in sorted(found)]

    def _receipt(self, snapshot: Path) -> Receipt:
        return read_receipt(self.receipt_path(snapshot))

    def _downloaded(self, snapshot: Path) -> list[Path]:
        stamps = {snapshot / name: at for name, at in self._receipt(snapshot).downloaded.items()}
        return [p for p, at in stamps.items() if p.is_file() and p.stat().st_mtime_ns == at]

    def _snapshot_of(self, path: Path) -> Path | None:
        steps = (
            path.relative_to(self.hub_cache).parts if path.is_relative_to(self.hub_cache) else ()
        )
        is_inside = len(steps) > 3 and steps[1] == "snapshots"
        return self.hub_cache.joinpath(*steps[:3]) if is_inside else None

    def _snapshots(self, repo: str) -> list[Path]:
        """Newest first. A repository's later commits do not undo an earlier download."""
        snapshots = (self.repo_folder(repo) / "snapshots").glob("*/")
        return sorted(snapshots, key=lambda path: path.stat().st_mtime, reverse=True)


def _repo_of(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")


def _sizes(snapshot: Path) -> dict[str, int]:
    return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in _ggufs(snapshot)}


def _ggufs(folder: Path) -> list[Path]:
    found = []
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(root, name) for name in files if is_gguf(name) and name[0] != "."]
    return [path for path in found if path.is_file()]


def _is_whole(path: Path) -> bool:
    # Unlike Path.is_file, this does not raise for a name that is too long.
    return all(os.path.isfile(part) for part in parts(str(path)))  # noqa: PTH113
