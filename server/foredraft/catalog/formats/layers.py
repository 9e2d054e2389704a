"""Settings come in layers: a recipe's flags, its own keys over them, and the command line's."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from foredraft.catalog.formats.llamacpp_flags import Key

_DRAFTERS = ("speculative_config", "drafters")
_SECTIONS = (("checkpoints",), ("recipe_options",), ("sampling",), ("speculative_config",))


@dataclass(frozen=True)
class Layer:
    """Values by their path in a recipe. None stands for the default, and hides a lower layer."""

    values: dict[Key, Any] = field(default_factory=dict)
    # The flag behind a value, for faults.
    sources: dict[Key, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # The warnings about settings that would have changed the answer or the placement.
    dropped: tuple[str, ...] = ()

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> Self:
        return cls(dict(_flattened(document, ())))

    def without(self, upper: "Layer") -> Self:
        """A shared bound from above also hides the drafters' own."""
        kept = {
            key: value
            for key, value in self.values.items()
            if not any(key[:length] in upper.values for length in range(1, len(key) + 1))
            and not (key[:2] == _DRAFTERS and (key[0], key[-1]) in upper.values)
        }
        sources = {key: flag for key, flag in self.sources.items() if key in kept}
        return replace(self, values=kept, sources=sources)

    def under(self, upper: "Layer") -> "Layer":
        lower = self.without(upper)
        return Layer(
            lower.values | upper.values,
            lower.sources | upper.sources,
            self.warnings + upper.warnings,
            self.dropped + upper.dropped,
        )

    def document(self) -> dict[str, Any]:
        document: dict[str, Any] = {section: {} for (section,) in _SECTIONS}
        for (*path, name), value in self.values.items():
            section = document
            for step in path:
                if not isinstance(section.get(step), dict):
                    section[step] = {}
                section = section[step]
            section[name] = copy.deepcopy(value)
        return document


def _flattened(section: Mapping[str, Any], path: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in section.items():
        key = (*path, name)
        is_section = (
            key in _SECTIONS
            or key == ("recipe_options", "chat_template_kwargs")
            or (key[:2] == _DRAFTERS and len(key) <= 3)
        )
        if is_section and isinstance(value, Mapping):
            yield from _flattened(value, key)
        else:
            yield key, value
