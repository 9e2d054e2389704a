"""The model files on this machine, and which of them Foredraft fetched. It uses no network."""

import filecmp
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from foredraft.catalog.checkpoint import (
    HubCheckpoint,
    absolute_path,
    companion_of,
    is_gguf,
)
from foredraft.catalog.files.local import companion_beside, find_ggufs, is_whole
from foredraft.catalog.files.manifests import named_blob
from foredraft.contracts.errors import DownloadError
from foredraft.contracts.gguf_header import parts
from foredraft.platform.atomic import write_atomically

_RECEIPT_VERSION = 1
# The name of an upload, also while it is not whole.
UPLOAD = re.compile(r"\.?sha256-([0-9a-f]{64})(\..+\.partial)?$")


@dataclass
class Receipt:
    """For one commit of a repository. The Hub's cache does not say which program fetched a file."""

    # The size of each GGUF.
    published: dict[str, int] = field(default_factory=dict)
    # Each file's modification time, which tells it from a later download by another program.
    downloaded: dict[str, int] = field(default_factory=dict)
    # The ETag of each file whose download was begun, which names its partial file.
    started: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LocalGguf:
    """`checkpoint` is how a recipe names it. `size` counts all the parts of a split file."""

    checkpoint: str
    path: Path
    size: int
    # For a file whose own name may say nothing, as Ollama's.
    label: str | None = None


def hub_cache_folder() -> Path:
    """Follows huggingface_hub's rule, which spares the HTTP process from importing it."""
    env = os.environ
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return absolute_path(os.path.expandvars(cache), Path())


def scratch_folder(destination: Path) -> Path:
    """Where this process converts into `destination`. The dot hides it from the list of models."""
    return destination.with_name(f".{destination.stem}.{os.getpid()}.partial")


@dataclass(frozen=True)
class Store:
    """Downloads lie in the Hugging Face cache; conversions, and the user's files, in `models`."""

    models: Path
    hub_cache: Path

    @property
    def uploads(self) -> Path:
        return self.models / "uploads"

    def is_upload(self, path: Path) -> bool:
        return path.parent == self.uploads and bool(UPLOAD.match(path.name))

    def locate(self, checkpoint: HubCheckpoint | Path) -> Path | None:
        return next(filter(is_whole, self.candidates(checkpoint)), None)

    def candidates(self, checkpoint: HubCheckpoint | Path) -> Iterator[Path]:
        """Where it may lie, best first, whether or not the file is there and whole."""
        if isinstance(checkpoint, Path):
            yield named_blob(checkpoint) or checkpoint
            yield from _in_other_snapshots(checkpoint)
            return
        if checkpoint.file is None:
            yield self.converted_path(checkpoint)
        # An ambiguous name is reported by the fetch, which sees the whole repository.
        with suppress(DownloadError):
            for snapshot in (each for repo in checkpoint.repos for each in self._snapshots(repo)):
                published = self._receipt(snapshot).published
                names = published or _sizes(snapshot)
                if selected := checkpoint.select(names, is_complete=bool(published)):
                    yield snapshot / selected[0]

    def converted_path(self, checkpoint: HubCheckpoint) -> Path:
        name = checkpoint.repo.split("/")[1]
        file = f"{name}-{checkpoint.converted_quant}.gguf"
        return self.models / "converted" / checkpoint.repo / file

    def repo_folder(self, repo: str) -> Path:
        return self.hub_cache / f"models--{repo.replace('/', '--')}"

    @contextmanager
    def changing_receipt(self, snapshot: Path) -> Iterator[Receipt]:
        path = self._receipt_path(snapshot)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            receipt = self._receipt(snapshot)
            yield receipt
            document = {"version": _RECEIPT_VERSION, **asdict(receipt)}
            write_atomically(path, json.dumps(document).encode())

    def companion(self, model: Path, kinds: Sequence[str]) -> HubCheckpoint | Path | None:
        """What lies beside a model, or was published beside it whether or not it is on disk."""
        if (snapshot := self._snapshot_of(model)) is None:
            return companion_beside(model, kinds) if kinds else None
        sizes = self._receipt(snapshot).published or _sizes(snapshot)
        name = companion_of(model.relative_to(snapshot).as_posix(), kinds, sizes)
        return HubCheckpoint(_repo_of(snapshot.parent.parent), file=name) if name else None

    def is_ours(self, path: Path) -> bool:
        """Whether Foredraft converted or downloaded it, or was sent it."""
        if self.is_upload(path):
            return True
        if (snapshot := self._snapshot_of(path)) is None:
            return path.is_relative_to(self.models / "converted") and not path.is_symlink()
        return path in self.downloaded(snapshot)

    def downloaded(self, snapshot: Path) -> list[Path]:
        """A link without its blob counts: a pull or a removal was killed between the two."""
        times = {snapshot / name: at for name, at in self._receipt(snapshot).downloaded.items()}
        return [
            path
            for path, at in times.items()
            if (path.stat().st_mtime_ns == at if path.exists() else path.is_symlink())
        ]

    def unfinished(self, checkpoint: HubCheckpoint) -> list[Path]:
        """What Foredraft has fetched for a checkpoint that is not whole yet."""
        if self.locate(checkpoint):
            return []
        found = []
        for snapshot in (each for repo in checkpoint.repos for each in self._snapshots(repo)):
            receipt, folder, names = self._receipt(snapshot), snapshot.parent.parent, []
            with suppress(DownloadError):
                names = checkpoint.select(receipt.published)
            if not (names or checkpoint.file or self.conversions(_repo_of(folder))):
                names = [name for name in receipt.started if not is_gguf(name)]
                found += self.conversion_inputs(_repo_of(folder))
            partials = {f"{receipt.started.get(name)}.partial" for name in names}
            found += [p for p in self.partial_downloads(_repo_of(folder)) if p.name in partials]
            found += sorted({snapshot / name for name in names} & set(self.downloaded(snapshot)))
        return list(dict.fromkeys(found))

    def conversions(self, repo: str) -> list[Path]:
        return find_ggufs(self.models / "converted" / repo)

    def conversion_inputs(self, repo: str) -> list[Path]:
        """What was downloaded to convert it, and what killed conversions left."""
        files = [path for each in self._snapshots(repo) for path in self.downloaded(each)]
        scratch = (self.models / "converted" / repo).glob(".*.partial")
        return [*scratch, *(path for path in files if not is_gguf(path.name))]

    def partial_downloads(self, repo: str) -> list[Path]:
        return sorted((self.repo_folder(repo) / "blobs").glob("*.partial"))

    def with_blobs(self, files: Sequence[Path]) -> list[Path]:
        """The files, each after the blobs that nothing else links to, so a kill orphans none.

        A snapshot links to its repository's blob, which may link to the cache's shared store.
        """
        going: dict[Path, None] = {}
        for file in files:
            if snapshot := self._snapshot_of(file):
                links = set(snapshot.parent.rglob("*")) - set(files)
                for blob in _blobs_of(file, snapshot.parent.parent / "blobs"):
                    if all(link.resolve() != blob.resolve() for link in links):
                        going |= dict.fromkeys([*self._shared_blob(blob), blob])
            going[file] = None
        return [path for path in going if os.path.lexists(path)]

    def conversions_by_name(self) -> dict[str, Path]:
        found = {}
        for path in sorted((self.models / "converted").glob("*/*/*.gguf")):
            repo, prefix = f"{path.parent.parent.name}/{path.parent.name}", f"{path.parent.name}-"
            if path.stem.startswith(prefix):
                found[f"{repo}:{path.stem.removeprefix(prefix)}"] = path
        return found

    def hub_files(self) -> dict[str, dict[str, Path]]:
        """Each repository's GGUFs by name, with those whose download was only begun."""
        found: dict[str, dict[str, Path]] = {}
        for repo in sorted(map(_repo_of, self.hub_cache.glob("models--*--*"))):
            files, snapshots = found.setdefault(repo, {}), self._snapshots(repo)[::-1]
            for each in snapshots:
                files |= {
                    name: each / name for name in self._receipt(each).started if is_gguf(name)
                }
            for each in snapshots:
                files |= {path.relative_to(each).as_posix(): path for path in find_ggufs(each)}
        return found

    def ggufs(self, folders: tuple[Path, ...] = ()) -> list[LocalGguf]:
        names = {path: str(path) for each in (self.models, *folders) for path in find_ggufs(each)}
        names |= {path: name for name, path in self.conversions_by_name().items()}
        for repo, files in self.hub_files().items():
            names |= {path: f"{repo}:{name}" for name, path in files.items()}
        found = {
            name: LocalGguf(name, path, sum(Path(part).stat().st_size for part in parts(str(path))))
            for path, name in names.items()
            if name.isprintable() and parts(path.name)[0] == path.name and is_whole(path)
        }
        return [found[name] for name in sorted(found)]

    def _shared_blob(self, blob: Path) -> list[Path]:
        """With its list of references. Empty while another repository links to it."""
        shared = _target(blob) if blob.is_symlink() else blob
        if shared.parent.parent != self.hub_cache / "blobs":
            return []
        others = set(self.hub_cache.glob("*--*/blobs/*")) - {blob}
        if any(other.is_symlink() and other.resolve() == blob.resolve() for other in others):
            return []
        return [shared, shared.with_suffix(".refs")]

    def _receipt_path(self, snapshot: Path) -> Path:
        return self.models / ".receipts" / snapshot.parent.parent.name / f"{snapshot.name}.json"

    def _receipt(self, snapshot: Path) -> Receipt:
        """An unreadable one is empty: names are then matched exactly, and no file is deleted."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            document = json.loads(self._receipt_path(snapshot).read_bytes())
            if document["version"] == _RECEIPT_VERSION:
                lists = document["published"], document["downloaded"], document.get("started", {})
                return Receipt(*map(dict, lists))
        return Receipt()

    def _snapshot_of(self, path: Path) -> Path | None:
        steps = (
            path.relative_to(self.hub_cache).parts if path.is_relative_to(self.hub_cache) else ()
        )
        is_inside = len(steps) > 3 and steps[1] == "snapshots"
        return self.hub_cache.joinpath(*steps[:3]) if is_inside else None

    def _snapshots(self, repo: str) -> list[Path]:
        """A repository's later commits do not undo an earlier download."""
        return _newest_first(self.repo_folder(repo) / "snapshots")


def _in_other_snapshots(path: Path) -> list[Path]:
    """In any cache of the Hub's layout, an update puts a file in a new snapshot. Newest first."""
    for snapshot in path.parents:
        if snapshot.parent.name == "snapshots" and snapshot.parts[-3].startswith("models--"):
            others = () if is_whole(path) else _newest_first(snapshot.parent)
            return [each / path.relative_to(snapshot) for each in others]
    return []


def _newest_first(snapshots: Path) -> list[Path]:
    return sorted(snapshots.glob("*/"), key=lambda path: path.stat().st_mtime, reverse=True)


def _blobs_of(file: Path, folder: Path) -> list[Path]:
    if file.is_symlink():
        return [_target(file)] if _target(file).parent == folder else []
    # Where links cannot be made, as on Windows, version 0.1 kept a blob beside each file's copy.
    blobs = (blob for blob in folder.glob("*") if blob.is_file() and not blob.suffix)
    return [blob for blob in blobs if file.is_file() and filecmp.cmp(blob, file, shallow=False)]


def _target(link: Path) -> Path:
    """One step, where `resolve` would follow every link."""
    return Path(os.path.normpath(link.parent / link.readlink()))


def _repo_of(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")


def _sizes(snapshot: Path) -> dict[str, int]:
    return {
        path.relative_to(snapshot).as_posix(): path.stat().st_size for path in find_ggufs(snapshot)
    }
