"""Finds the folders that ship with the package."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parent.parent


def bundled_folder(name: Literal["recipes", "webui"]) -> Path:
    """A wheel holds the folder inside the package; a checkout holds it at its root."""
    installed = _PACKAGE / "bundled" / name
    return installed if installed.is_dir() else _PACKAGE.parent.parent / name
