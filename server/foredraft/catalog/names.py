"""Which of the listed models a name means."""

import time
import unicodedata
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from foredraft.catalog.files.manifests import manifest_of
from foredraft.catalog.recipe_reader import Entry

# For this long, a name may go on meaning one model although a new file would take it over.
_FRESH_SECONDS = 30
# File systems keep times this coarsely.
_TICK_SECONDS = 2
_MOST_UNKNOWN = 16


def by_id(entries: Mapping[str, Entry], model_id: str) -> Entry | None:
    """Letter case and Lemonade's `user.` prefix may differ."""
    if model_id in entries:
        return entries[model_id]
    wanted = _plain(model_id).removeprefix("user.")
    alike = [e for name, e in entries.items() if _plain(name).removeprefix("user.") == wanted]
    alike = [entry for entry in alike if entry.origin != "discovered"] or alike
    return alike[0] if len(alike) == 1 else None


def by_alias(entries: Mapping[str, Entry], alias: str, preferred: Container[str]) -> Entry | None:
    """Among several, one of the `preferred` ids wins, and then the latest folder's."""
    claiming = [e for e in entries.values() if _plain(alias) in map(_plain, e.recipe.aliases)]
    return max(reversed(claiming), key=lambda entry: entry.id in preferred, default=None)


def _plain(name: str) -> str:
    """macOS stores a file name's accents as characters of their own, and keyboards do not."""
    return unicodedata.normalize("NFC", name).lower()


@dataclass
class Listing:
    """What the last search of all the folders found. It spares each request a search of its own."""

    # The recipes, the flags and the hidden models that it was made with.
    inputs: object = None
    entries: dict[str, Entry] = field(default_factory=dict)
    began: float = 0.0
    # The latest names that went to the model whose aliases hold "*".
    unknown: tuple[str, ...] = ()

    def add_unknown(self, name: str) -> None:
        if name not in self.unknown:
            self.unknown = (name, *self.unknown)[:_MOST_UNKNOWN]

    def is_fresh(self, inputs: object) -> bool:
        return 0 <= time.time() - self.began < _FRESH_SECONDS and inputs == self.inputs

    def is_true_of(self, entry: Entry) -> bool:
        """Only a manifest's contents go into a discovered model's recipe."""
        manifest = manifest_of(Path(entry.recipe.checkpoints.main))
        with suppress(OSError):
            return not manifest or manifest.stat().st_mtime < self.began - _TICK_SECONDS
        return False
