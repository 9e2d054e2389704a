"""Where a GGUF's saved conversations lie."""

import hashlib
import os
from pathlib import Path


def conversations_folder(cache_folder: Path, model: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(model.resolve())).hexdigest()[:12]
    return cache_folder / f"{model.stem[:80]}-{digest}"
