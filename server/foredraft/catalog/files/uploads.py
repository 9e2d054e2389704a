"""Stores the GGUFs that `ollama create` sends, each under its digest."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.catalog.files.manifests import blob_name
from foredraft.catalog.validation import shown
from foredraft.contracts.errors import BodyTooLargeError, InvalidRequestError
from foredraft.platform.atomic import atomic_write

# The size of an upload is not known before its end, and other programs need the disk too.
_KEPT_FREE = 1 << 30
_MAGIC = b"GGUF"


def upload_path(folder: Path, digest: str) -> Path:
    try:
        return folder / blob_name(digest)
    except ValueError:
        raise InvalidRequestError(
            f"{shown(digest)} is not a digest. Write sha256: and 64 lower-case hexadecimal digits."
        ) from None


@contextmanager
def receiving(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Yields what takes each piece. The file appears only if it is a GGUF with its name's digest.

    Each piece and the exit block.
    """
    digest, start = hashlib.sha256(), b""

    def write(piece: bytes) -> None:
        nonlocal start
        start += piece[: len(_MAGIC) - len(start)]
        if not _MAGIC.startswith(start):
            raise InvalidRequestError(
                "Only GGUF files are taken. To convert safetensors, name their repository on "
                "Hugging Face, as in FROM hf.co/ORG/REPO:Q4_K_M."
            )
        if shutil.disk_usage(path.parent).free - len(piece) < _KEPT_FREE:
            raise BodyTooLargeError(
                f"The upload would leave less than {_KEPT_FREE >> 30} GiB free in {path.parent}. "
                "Free some space, or run `foredraft add` on the file, which copies nothing."
            )
        digest.update(piece)
        file.write(piece)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial:
            with partial.open("wb") as file:
                yield write
            if (found := f"sha256-{digest.hexdigest()}") != path.name:
                raise InvalidRequestError(f"The upload's digest is {found}, not {path.name}.")
            if (facts := facts_of(partial)).kind == "unreadable":
                raise InvalidRequestError(str(facts.problem).replace(str(partial), "The upload"))
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be written: {error.strerror}.") from error
