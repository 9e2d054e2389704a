"""A recipe file's bytes as a JSON object, however an editor saved them."""

import json
import math
from pathlib import Path
from typing import Any

from foredraft.catalog.validation import FieldError, shown
from foredraft.contracts.files import decode_text, undecodable

LARGEST_FILE = 1 << 20
_DEEPEST = 32
_HINTS = (
    (("/", "#"), 'JSON has no comments; put remarks in "description".'),
    (("'", "“", "”", "‘", "’"), "JSON needs straight double quotes."),
    (("```",), "Remove the Markdown fence around it."),
    (("True", "False", "None"), "Write true, false or null."),
    (("\\",), "Write a backslash twice, or use / in paths."),
)


def read_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise FieldError("", "is not a file.")
        with path.open("rb") as file:
            return within_limit(file.read(LARGEST_FILE + 1))
    except OSError as error:
        raise FieldError("", f"cannot be read: {error.strerror}.") from None


def read_text(path: Path) -> str:
    try:
        return decode_text(read_bytes(path))
    except ValueError as error:
        raise FieldError("", str(error)) from None


def within_limit(data: bytes) -> bytes:
    if len(data) > LARGEST_FILE:
        raise FieldError("", "is over 1 MB, which is too large for settings or a template.")
    return data


def parse_document(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise FieldError("", undecodable(error)) from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            shortest = '{"checkpoint": "org/repo:Q4_0"}'
            raise FieldError("", f"is empty. The shortest recipe is {shortest}.") from None
        raise FieldError(f"line {error.lineno}, column {error.colno}", _explain(error)) from None
    except (RecursionError, ValueError):
        raise FieldError("", "is nested too deeply, or holds a huge number.") from None
    if not isinstance(document, dict):
        raise FieldError("", f"holds {shown(document)}, but a recipe is one object: {{...}}.")
    check_values(document)
    return document


def check_values(value: object, key: str = "", depth: int = 0) -> None:
    """Refuses what Python's JSON reader lets through but could not be written out again."""
    if depth > _DEEPEST:
        raise FieldError(key[:100], f"is nested more than {_DEEPEST} levels deep.")
    if isinstance(value, dict):
        for name, item in value.items():
            check_values(name, key)
            check_values(item, f"{key}.{name}" if key else name, depth + 1)
    elif isinstance(value, list):
        for item in value:
            check_values(item, key, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise FieldError(key, "should be a finite number.")
    elif isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        raise FieldError(key, "holds half of a surrogate pair. Write the character itself.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document and document[key] != value:
            raise FieldError(key, "appears twice, with different values. Keep one.")
        document[key] = value
    return document


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    hint = next((hint for starts, hint in _HINTS if after.startswith(starts)), "")
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        hint = "Remove the comma before the closing bracket."
    elif not after:
        hint = "The file ends early; close its brackets."
    return f"not valid JSON ({error.msg}). {hint}".strip()
