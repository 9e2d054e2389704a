"""What Hugging Face offers, before anything is downloaded. Run these in a child process."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from huggingface_hub import HfApi, constants, errors

from foredraft.catalog.checkpoint import (
    HEADS,
    PROJECTOR,
    HubCheckpoint,
    companion_kind,
    companion_of,
    is_gguf,
    quantization_of,
)
from foredraft.catalog.hub import UnavailableError, explained
from foredraft.contracts.errors import DownloadError
from foredraft.contracts.gguf_header import parts, unsplit

_MOST_RESULTS = 30

Json = dict[str, Any]


def search(words: str) -> list[Json]:
    """Repositories of GGUFs, the most downloaded first."""
    with _asking("the search"):
        found = HfApi().list_models(
            filter="gguf",
            search=words,
            sort="downloads",
            limit=_MOST_RESULTS,
            expand=["downloads", "gated"],
        )
        return [
            {"repo": each.id, "downloads": each.downloads or 0, "gated": bool(each.gated)}
            for each in found
        ]


def offers(checkpoint: HubCheckpoint) -> Json:
    """The GGUFs of the repository, or else of its sibling, which a download would fall back on."""
    own = _offers(checkpoint, checkpoint.repo)
    for sibling in checkpoint.repos[1:] if not own["quantizations"] else ():
        with contextlib.suppress(UnavailableError):
            if (offered := _offers(checkpoint, sibling))["quantizations"]:
                return offered
    return own


def _offers(wanted: HubCheckpoint, repo: str) -> Json:
    with _asking(repo):
        info = HfApi().model_info(repo, files_metadata=True)
        is_closed = bool(info.gated) and not _is_open_to_us(repo)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    ggufs = {name: size for name, size in sizes.items() if is_gguf(name)}
    models = [
        name
        for name in ggufs
        if not companion_kind(name) and _picked(HubCheckpoint(repo, file=name), ggufs) == name
    ]

    def size(name: str | None) -> int:
        return sum(ggufs.get(part, 0) for part in parts(name)) if name else 0

    def quantization(name: str) -> Json:
        tag = quantization_of(name)
        short = HubCheckpoint(repo, quant=tag)
        is_unique = tag and _picked(short, ggufs) == name
        return {
            "name": tag if is_unique else unsplit(name),
            "checkpoint": str(short if is_unique else HubCheckpoint(repo, file=name)),
            # A published head comes with the model.
            "size": size(name) + size(companion_of(name, HEADS, ggufs)),
            "is_named": bool(wanted.file or wanted.quant) and _picked(wanted, ggufs) == name,
        }

    projector = companion_of(models[0], [PROJECTOR], ggufs) if models else None
    return {
        "repo": repo,
        "is_closed": is_closed,
        "quantizations": sorted(map(quantization, models), key=lambda each: each["size"]),
        "projector": projector and {"checkpoint": f"{repo}:{projector}", "size": size(projector)},
        "convertible": any(name.endswith(".safetensors") for name in sizes),
    }


def _picked(checkpoint: HubCheckpoint, names: Iterable[str]) -> str | None:
    """The first part of what a download would take. None if it would take none, or be unsure."""
    try:
        return next(iter(checkpoint.select(names)), None)
    except DownloadError:
        return None


def _is_open_to_us(repo: str) -> bool:
    """Anyone may list a gated repository's files."""
    try:
        HfApi().auth_check(repo)
    except errors.GatedRepoError:
        return False
    return True


@contextlib.contextmanager
def _asking(what: str) -> Iterator[None]:
    if constants.HF_HUB_OFFLINE:
        raise DownloadError("The server cannot ask Hugging Face, since HF_HUB_OFFLINE is set.")
    with explained(what):
        yield
