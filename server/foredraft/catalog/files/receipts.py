"""What a repository published, and which of its files Foredraft downloaded.

Other programs fill the Hugging Face cache too, and it does not say whose a file is.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from foredraft.catalog.atomic import write_atomically

_VERSION = 1


@dataclass
class Receipt:
    """For one commit of a repository."""

    # The size of each GGUF.
    published: dict[str, int] = field(default_factory=dict)
    # Each file's modification time, which tells it from a later download by another program.
    downloaded: dict[str, int] = field(default_factory=dict)


def read_receipt(path: Path) -> Receipt:
    """An unreadable one is empty: names are then matched exactly, and no file is deleted."""
    try:
        document = json.loads(path.read_bytes())
        if document["version"] == _VERSION:
            return Receipt(dict(document["published"]), dict(document["downloaded"]))
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return Receipt()


@contextmanager
def changing_receipt(path: Path) -> Iterator[Receipt]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        receipt = read_receipt(path)
        yield receipt
        write_atomically(path, json.dumps({"version": _VERSION, **asdict(receipt)}).encode())
