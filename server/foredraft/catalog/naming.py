"""Which recipe a name means."""

from collections.abc import Container, Mapping

from foredraft.catalog.faults import nearest, shown
from foredraft.catalog.recipe_reader import Entry
from foredraft.contracts.errors import UnknownModelError


def by_id(entries: Mapping[str, Entry], model_id: str) -> Entry | None:
    """Letter case and Lemonade's `user.` prefix may differ."""
    if model_id in entries:
        return entries[model_id]
    wanted = model_id.lower().removeprefix("user.")
    alike = [
        entry for name, entry in entries.items() if name.lower().removeprefix("user.") == wanted
    ]
    return alike[0] if len(alike) == 1 else None


def by_alias(entries: Mapping[str, Entry], alias: str, preferred: Container[str]) -> Entry | None:
    """Among several, one of the `preferred` ids wins, and then the latest folder's."""
    claiming = [e for e in entries.values() if alias.lower() in map(str.lower, e.recipe.aliases)]
    return max(reversed(claiming), key=lambda entry: entry.id in preferred, default=None)


def unknown(entries: Mapping[str, Entry], model_id: str) -> UnknownModelError:
    close = nearest(model_id, entries, 0.6)
    hint = f"Did you mean {shown(close)}?" if close else "`foredraft list` shows the recipes."
    return UnknownModelError(f"The model {shown(model_id)} does not exist. {hint}")
