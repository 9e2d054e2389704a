"""Where a GGUF's saved conversations lie, and its learned drafter's head start."""

import hashlib
import os
from pathlib import Path


def conversations_folder(cache_folder: Path, model: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(model.resolve())).hexdigest()[:12]
    return cache_folder / f"{model.stem[:80]}-{digest}"


def head_start_file(home: Path, model: Path) -> Path:
    """It holds nobody's text and takes long to make, so it does not expire with those."""
    return Path(f"{conversations_folder(home / 'head-starts', model)}.npz")
