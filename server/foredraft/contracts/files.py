"""Foredraft's home, the folders that ship with the package, and the text of a user's file."""

import json
import os
from pathlib import Path
from typing import Literal

import platformdirs

_PACKAGE = Path(__file__).resolve().parent.parent


def bundled_folder(name: Literal["recipes", "webui"]) -> Path:
    """A wheel holds the folder inside the package; a checkout holds it at its root."""
    installed = _PACKAGE / "bundled" / name
    return installed if installed.is_dir() else _PACKAGE.parent.parent / name


def default_home() -> Path:
    home = os.environ.get("FOREDRAFT_HOME")
    return Path(home) if home else platformdirs.user_data_path("foredraft", appauthor=False)


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. Raises ValueError with the end of a sentence."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(undecodable(error)) from None
    if "\0" in text:
        raise ValueError("is not text: it holds NUL bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def undecodable(error: UnicodeDecodeError) -> str:
    line = error.object.count(b"\n", 0, error.start) + 1
    byte = error.object[error.start]
    return (
        f"is not {error.encoding.upper()} text: line {line} holds the byte 0x{byte:02X}. "
        "Save it as UTF-8."
    )
