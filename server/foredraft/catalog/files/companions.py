"""The projectors and draft heads that publishers put beside a model, under the same tags."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from foredraft.contracts.gguf_header import parts

PROJECTOR = "mmproj"
# Where several are published, the first is taken.
HEADS = ("mtp", "dspark", "dflash", "eagle3")

_ANYWHERE = re.compile(r"mmproj|imatrix")
_HEAD = re.compile(rf"({'|'.join(HEADS)})(?:[-_.]|$)")
_TYPES = {PROJECTOR: ("f16", "bf16", "q8_0"), **dict.fromkeys(HEADS, ("q8_0", "f16", "bf16"))}


def companion_kind(name: str) -> str | None:
    """By the file's name or one of its folders'. None for a model."""
    for step in reversed(PurePosixPath(name.lower()).parts):
        if found := _ANYWHERE.search(step):
            return found[0]
        if found := _HEAD.match(step):
            return found[1]
    return None


def companion_of(model: str, kinds: Sequence[str], sizes: Mapping[str, int]) -> str | None:
    """The file of one of these kinds whose name is most like the model's."""

    def size(name: str) -> int:
        return sum(sizes.get(part, 0) for part in parts(name))

    def distance(name: str) -> tuple[int, int, str]:
        words, types = _words(name), _TYPES[kind]
        rank = next((rank for rank, tag in enumerate(types) if tag in words), len(types))
        return -len(words & _words(model)), rank, name

    if companion_kind(model):
        return None
    for kind in kinds:
        found = [name for name in sizes if companion_kind(name) == kind and parts(name)[0] == name]
        # A folder named MTP may as well hold whole models that have MTP layers.
        found = [name for name in found if kind == PROJECTOR or 2 * size(name) < size(model)]
        if found:
            return min(found, key=distance)
    return None


def _words(name: str) -> set[str]:
    return set(re.split(r"[-./]", name.lower()))
