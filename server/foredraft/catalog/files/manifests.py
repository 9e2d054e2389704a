"""Ollama's manifests, each of which lists a model's blobs by their digests.

A blob's name changes whenever Ollama updates the model, and the manifest's does not. So a recipe
names a blob as MANIFEST#LAYER, such as `.../library/llama3.2/latest#model`.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from foredraft.catalog.recipe_file import read_bytes
from foredraft.catalog.validation import FieldError

# What reading a JSON file of another shape raises.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")


def blob_name(digest: str) -> str:
    """Raises `ValueError` for anything but a SHA-256 digest."""
    if (match := _DIGEST.fullmatch(digest)) is None:
        raise ValueError
    return f"sha256-{match[1]}"


def blobs_of(manifest: Path) -> defaultdict[str, list[Path]]:
    """By layer. It lies at STORE/manifests/HOST/NAMESPACE/MODEL/TAG."""
    blobs = defaultdict(list)
    for layer in json.loads(read_bytes(manifest))["layers"] or ():
        blob = manifest.parents[4] / "blobs" / blob_name(layer["digest"])
        blobs[layer["mediaType"].removeprefix(_LAYER)].append(blob)
    return blobs


def manifest_of(checkpoint: Path) -> Path | None:
    tag, _, layer = checkpoint.name.partition("#")
    is_layer = tag and layer and checkpoint.parts[-5:-4] == ("manifests",)
    return checkpoint.with_name(tag) if is_layer else None


def named_blob(checkpoint: Path) -> Path | None:
    """The blob that MANIFEST#LAYER means now."""
    if manifest := manifest_of(checkpoint):
        with suppress(FieldError, *MISSHAPEN):
            return blobs_of(manifest)[checkpoint.name.partition("#")[2]][0]
    return None
