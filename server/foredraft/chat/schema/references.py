"""Finds what a local `$ref` points to."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from foredraft.chat.schema import Schema


class References:
    def __init__(self, root: Schema) -> None:
        self._root = root

    def target(self, reference: object) -> Any:
        """Raises `LookupError` for what is not in this schema."""
        if not isinstance(reference, str):
            raise LookupError
        if reference in self._named:
            return self._named[reference]
        base, _, pointer = reference.partition("#")
        node = self._named[base] if base else self._root
        anchor, *steps = unquote(pointer).split("/")
        if anchor:
            return self._named[f"#{anchor}"]
        for step in steps:
            if isinstance(node, list) and step.isascii() and step.isdigit() and len(step) < 10:
                node = node[int(step)]
            elif isinstance(node, Mapping):
                node = node[step.replace("~1", "/").replace("~0", "~")]
            else:
                raise LookupError
        return node

    @cached_property
    def _named(self) -> dict[str, Schema]:
        named: dict[str, Schema] = {}
        waiting: list[Any] = [self._root]
        while waiting:
            node = waiting.pop()
            if isinstance(node, list):
                waiting += node
            elif isinstance(node, Mapping):
                for keyword, prefix in (("$id", ""), ("$anchor", "#")):
                    if isinstance(name := node.get(keyword), str):
                        named.setdefault(prefix + name, node)
                waiting += node.values()
        return named
