"""What a checkpoint's name means, and which files of a repository it picks."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from foredraft.catalog.validation import FieldError, text_of
from foredraft.contracts.errors import DownloadError
from foredraft.contracts.gguf_header import parts, unsplit

DEFAULT_QUANT = "Q4_K_M"
ANY_QUANT = "*"
FORMS = "org/repo:QUANT, org/repo:file.gguf, a Hugging Face URL or the path of a .gguf file"

_NAME = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_HUB = re.compile(rf"({_NAME}/{_NAME})(?::(.+))?")
_QUANT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*|\*")
_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://", re.IGNORECASE)
_PATH = re.compile(r"/|\.\.?/|~|[A-Za-z]:/")
_TYPE_IN_NAME = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3}(?![a-z0-9]))*|B?FP?(?:16|32)"
    r"|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)

# Publishers put projectors and draft heads beside a model, under the same tags.
PROJECTOR = "mmproj"
# Where several are published, the first is taken.
HEADS = ("mtp", "dspark", "dflash", "eagle3")

_ANYWHERE = re.compile(r"mmproj|imatrix")
# What publishers call each kind of head.
HEAD_NAMES = {kind: kind for kind in HEADS} | {"dflash2": "dflash", "lilicorr": "dflash"}
_HEAD = re.compile(rf"({'|'.join(HEAD_NAMES)})(?:[-_.]|$)")
_TYPES = {PROJECTOR: ("f16", "bf16", "q8_0"), **dict.fromkeys(HEADS, ("q8_0", "f16", "bf16"))}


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
    def converted_quant(self) -> str:
        return DEFAULT_QUANT if self.quant in (None, ANY_QUANT) else str(self.quant)

    @property
    def repos(self) -> tuple[str, ...]:
        """Where a published GGUF may be. Publishers keep theirs in a sibling repository."""
        if self.repo.upper().endswith("-GGUF"):
            return (self.repo,)
        return self.repo, f"{self.repo}-GGUF"

    def select(self, names: Iterable[str], *, is_complete: bool = True) -> list[str]:
        """The GGUF's parts, in order; empty if it is not whole among `names`.

        A second choice is taken only if `names` are all that the repository has.
        """
        present = set(names)
        whole = sorted(
            name
            for name in present
            if is_gguf(name) and parts(name)[0] == name and present.issuperset(parts(name))
        )
        matches = self._by_file(whole) if self.file else self._by_quant(whole, is_complete)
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

    def _by_quant(self, names: list[str], is_complete: bool) -> list[str]:
        models = [name for name in names if not companion_kind(name)]
        if not models:
            # The repository may be a head's own.
            models = [name for name in names if str(companion_kind(name)) in self.repo.lower()]
        if self.quant == ANY_QUANT:
            return models[:1] if is_complete or len(models) == 1 else []
        # UD-Q4_K_M and Q4_K_M are different files, as are Q4_K and Q4_K_M.
        quant = self.quant or DEFAULT_QUANT
        tags = [quant, f"UD-{quant}", *(() if self.quant else ("Q8_0",))]
        for tag in tags if is_complete else tags[:1]:
            pattern = re.compile(rf"(?:^|[-_./])(?<!UD-){re.escape(tag)}[-./]", re.IGNORECASE)
            if matches := [name for name in models if pattern.search(name)]:
                return matches
        return models[:1] if not self.quant and (is_complete or len(models) == 1) else []


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_model_file(path: Path) -> bool:
    """As against a recipe. Ollama's models have no suffix, and Notepad adds .txt to a recipe's."""
    try:
        with path.open("rb") as file:
            return is_gguf(path.name) or file.read(4) == b"GGUF" or path.stat().st_size > 1 << 20
    except OSError:
        return True


def absolute_path(text: str, folder: Path) -> Path:
    """Symbolic links are kept: a split GGUF's other parts lie beside the link."""
    portable = text.replace("\\", "/")
    return Path(os.path.abspath(folder / os.path.expanduser(portable)))  # noqa: PTH100, PTH111


def parse_checkpoint(text: str, folder: Path = Path()) -> HubCheckpoint | Path:
    """A relative path starts at `folder`. Raises ValueError for text of no known form."""
    url = _HUB_URL.match(text)
    if text.startswith("file://"):
        text = re.sub(r"^/(?=[A-Za-z]:)", "", unquote(urlsplit(text).path))
    elif url and len(text) <= 4096:
        text = _short_form(text[url.end() :])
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
    elif not url and (is_gguf(text) or _PATH.match(text.replace("\\", "/"))):
        return Path(parts(str(absolute_path(text, folder)))[0])
    raise ValueError(f"{text[:200]!r} is not a checkpoint. Write {FORMS}.")


def _short_form(address: str) -> str:
    """ORG/REPO:VARIANT, from what follows the Hub's host in the address of a page or a file."""
    url = urlsplit(f"/{address}")
    path, _, tag = unquote(url.path).strip("/").partition(":")
    steps = path.split("/")
    repo, rest = "/".join(steps[:2]), steps[2:]
    if len(steps) < 2 or steps[0] in ("datasets", "spaces", "collections") or is_gguf(repo):
        raise ValueError(f"{address[:200]!r} is not a model on Hugging Face. Write {FORMS}.")
    if rest[:1] in (["blob"], ["resolve"], ["raw"], ["tree"]):
        if rest[1:2] not in ([], ["main"]):
            raise ValueError(
                f"{address[:200]!r} names the revision {rest[1][:50]!r}, and only main is fetched. "
                "Write main in its place, or download the file and give its path."
            )
        rest = rest[2:]
    inner = parse_qs(url.query).get("show_file_info", ["/".join(rest)])[0]
    variant = inner if is_gguf(inner) else quantization_of(inner) or tag
    return f"{repo}:{variant}" if variant not in ("", "latest") else repo


def checkpoint_at(value: object, key: str, folder: Path) -> str:
    """A recipe's value in its one spelling. Raises `FieldError`."""
    try:
        return str(parse_checkpoint(text_of(value, key), folder))
    except ValueError as error:
        raise FieldError(key, str(error)) from None


def model_id_of(path: Path) -> str:
    """The file's stem, less the numbering of a split GGUF."""
    return Path(unsplit(path.name)).stem


def quantization_of(name: str) -> str | None:
    found = _TYPE_IN_NAME.findall(unsplit(name))
    return str(found[-1]).upper() if found else None


def model_words(name: str) -> frozenset[str]:
    """What a file's name says of its model, less its type and its kind."""
    stem = _TYPE_IN_NAME.sub("", model_id_of(Path(name))).lower()
    words = re.split(r"[-_ ]|(?<!\d)\.|\.(?!\d)", stem)
    return frozenset(words) - {"", "model", "ggml", "draft", "head", PROJECTOR, *HEAD_NAMES}


def companion_kind(name: str) -> str | None:
    """By the file's name or one of its folders'. None for a model."""
    for step in reversed(PurePosixPath(name.lower()).parts):
        if found := _ANYWHERE.search(step):
            return found[0]
        if found := _HEAD.match(step):
            return HEAD_NAMES[found[1]]
    return None


def companion_of(model: str, kinds: Sequence[str], sizes: Mapping[str, int]) -> str | None:
    """The file of one of these kinds whose name is most like the model's."""

    def size(name: str) -> int:
        return sum(sizes.get(part, 0) for part in parts(name))

    if companion_kind(model):
        return None
    for kind in kinds:
        found = [name for name in sizes if companion_kind(name) == kind and parts(name)[0] == name]
        # A folder named MTP may as well hold whole models that have MTP layers.
        found = [name for name in found if kind == PROJECTOR or 2 * size(name) < size(model)]
        if found:
            return closest_companion(model, kind, found)
    return None


def closest_companion(model: str, kind: str, names: Iterable[str]) -> str | None:
    def distance(name: str) -> tuple[int, int, str]:
        words, types = _words(name), _TYPES[kind]
        rank = next((rank for rank, tag in enumerate(types) if tag in words), len(types))
        return -len(words & _words(model)), rank, name

    return min(names, key=distance, default=None)


def _words(name: str) -> set[str]:
    return set(re.split(r"[-./]", name.lower()))
