"""The server's API keys: their names, and which of them are admin keys."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from foredraft.contracts.errors import SettingsError
from foredraft.contracts.files import decode_text
from foredraft.workers.stats import Caller

_LARGEST_FILE = 1 << 20
_LONGEST_NAME = 64


def digest(key: bytes) -> str:
    """Saved conversations and learned files are found by it, so it must never change."""
    return hashlib.sha256(key).hexdigest()


def named_keys(
    api_keys: Sequence[str], file: Path | None, admin_keys: Sequence[str]
) -> dict[str, Caller]:
    """By secret, in the order given. No error quotes a key."""
    listed = [(key, "") for key in api_keys] + (_read(file) if file else [])
    given: dict[str, str] = {}
    for key, name in listed:
        given[key] = given.get(key) or name
    names = {key: name or f"key-{place}" for place, (key, name) in enumerate(given.items(), 1)}
    spare = itertools.chain(["admin"], (f"admin-{place}" for place in itertools.count(2)))
    taken = set(names.values())
    for key in admin_keys:
        if key not in names:
            names[key] = next(name for name in spare if name not in taken)
    if not names.keys().isdisjoint(given.values()):
        raise SettingsError(f"{file}: a key's name is itself a key. Put each on a line of its own.")
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise SettingsError(f"{file}: {count} keys have the name '{name}'. Rename one.")
    admins = admin_keys or list(names)[:1]
    return {key: Caller(name, key in admins) for key, name in names.items()}


def _read(path: Path) -> list[tuple[str, str]]:
    """Each key, with its name if it has one."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("is over 1 MB, which is too large for a list of keys.")
        lines = decode_text(data).split("\n")
    except OSError as error:
        raise SettingsError(f"--api-key-file {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise SettingsError(f"--api-key-file {path} {error}") from None
    keys = []
    for number, line in enumerate(lines, 1):
        key, *words = line.split() or ["#"]
        if key.startswith("#"):
            continue
        name = " ".join(words).lstrip("# ")
        if key.endswith(",") or not (key + name).isprintable() or len(name) > _LONGEST_NAME:
            raise SettingsError(
                f"{path}, line {number}: write one key, and then if you like a space and a name "
                f"of up to {_LONGEST_NAME} characters, with no comma or invisible character."
            )
        keys.append((key, name))
    if not keys:
        raise SettingsError(f"--api-key-file {path} holds no key. Write one key on each line.")
    return keys
