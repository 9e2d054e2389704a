"""What a checkpoint's name means, and which files of a repository it picks."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from foredraft.contracts.errors import DownloadError
from foredraft.contracts.gguf_header import parts as parts
from foredraft.contracts.gguf_header import unsplit

DEFAULT_QUANT = "Q4_K_M"
FORMS = "org/repo:QUANT, org/repo:file.gguf or the path of a .gguf file"

_NAME = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_HUB = re.compile(rf"({_NAME}/{_NAME})(?::(.+))?")
_QUANT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_COMPANION = re.compile(r"(mmproj|imatrix)|^(mtp|eagle3|dflash|dspark)[-_.]", re.IGNORECASE)


@dataclass(frozen=True)
class HubCheckpoint:
    """With neither a file nor a quantization, the repository's default is meant."""

    repo: str
    file: str | None = None
    quant: str | None = None

    def __str__(self) -> str:
        variant = self.file or self.quant
        return f"{self.repo}:{variant}" if variant else self.repo

    @property
    def repos(self) -> tuple[str, ...]:
        """Where a published GGUF may be. Publishers keep theirs in a sibling repository."""
        if self.repo.upper().endswith("-GGUF"):
            return (self.repo,)
        return self.repo, f"{self.repo}-GGUF"

    def select(self, names: Iterable[str]) -> list[str]:
        """The GGUF's parts, in order; empty if it is not whole among `names`."""
        present = set(names)
        whole = sorted(
            name
            for name in present
            if is_gguf(name) and parts(name)[0] == name and present.issuperset(parts(name))
        )
        matches = self._by_file(whole) if self.file else self._by_quant(whole)
        # Some publishers offer the same weights both in one file and split.
        matches = [name for name in matches if unsplit(name) not in set(matches) - {name}]
        if len(matches) > 1:
            raise DownloadError(
                f"{self} matches several files: {', '.join(matches)}. "
                f"Name one, as in {self.repo}:{matches[0]}."
            )
        return parts(matches[0]) if matches else []

    def _by_file(self, names: list[str]) -> list[str]:
        wanted = parts(self.file or "")[0]
        if wanted in names:
            return [wanted]
        return [name for name in names if f"/{name}".lower().endswith(f"/{wanted}".lower())]

    def _by_quant(self, names: list[str]) -> list[str]:
        models = [name for name in names if not self._is_companion(name)]
        # UD-Q4_K_M and Q4_K_M are different files, as are Q4_K and Q4_K_M.
        quant = re.escape(self.quant or DEFAULT_QUANT)
        tag = re.compile(rf"(?:^|[-_./])(?<!UD-){quant}[-./]", re.IGNORECASE)
        matches = [name for name in models if tag.search(name)]
        return models if not self.quant and len(models) == 1 else matches

    def _is_companion(self, name: str) -> bool:
        """Vision projectors and draft heads lie beside the model and carry the same tags."""
        found = _COMPANION.search(PurePosixPath(name).name)
        return found is not None and (found[1] or found[2]).lower() not in self.repo.lower()


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def absolute_path(text: str, folder: Path) -> Path:
    """Symbolic links are kept: a split GGUF's other parts lie beside the link."""
    portable = text.replace("\\", "/")
    return Path(os.path.abspath(folder / os.path.expanduser(portable)))  # noqa: PTH100, PTH111


def parse_checkpoint(text: str, folder: Path = Path()) -> HubCheckpoint | Path:
    """A relative path starts at `folder`. Raises ValueError for text of no known form."""
    if not text.isprintable() or len(text) > 4096 or "://" in text:
        raise ValueError(f"{text[:200]!r} is not a checkpoint. Write {FORMS}.")
    hub = _HUB.fullmatch(text)
    if hub and not is_gguf(hub[1]) and ".." not in hub[1] and "--" not in hub[1]:
        repo, variant = hub.groups()
        if variant is None:
            return HubCheckpoint(repo)
        if is_gguf(variant) and not {"", ".."} & set(re.split(r"[/\\]", variant)):
            return HubCheckpoint(repo, file=variant)
        if _QUANT.fullmatch(variant):
            return HubCheckpoint(repo, quant=variant.upper())
    elif is_gguf(text) or text.startswith(("/", "./", "../", "~")):
        return Path(parts(str(absolute_path(text, folder)))[0])
    raise ValueError(f"{text[:200]!r} is not a checkpoint. Write {FORMS}.")


def model_id_of(path: Path) -> str:
    """The file's stem, less the numbering of a split GGUF."""
    return Path(unsplit(path.name)).stem
