"""Reads the files that the user names."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foredraft.contracts.errors import BenchError
from foredraft.contracts.files import decode_text


def read_json(path: Path) -> Any:
    return parse_json(_text(path), str(path))


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line number."""
    # `splitlines` would also split at separators that JSON allows inside a string.
    for number, line in enumerate(_text(path).split("\n"), 1):
        if line.strip():
            yield number, parse_json(line, f"{path}, line {number},")


def parse_json(text: str, origin: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{origin} is not valid JSON: {error}") from error


def _text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise BenchError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise BenchError(f"{path} {error}") from error
