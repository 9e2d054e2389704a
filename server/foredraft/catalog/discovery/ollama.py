"""Ollama's store, which has a manifest for each name."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from foredraft.catalog.checkpoint import absolute_path
from foredraft.catalog.discovery.folders import Found
from foredraft.catalog.files.manifests import MISSHAPEN, blobs_of
from foredraft.catalog.formats.modelfile import Modelfile
from foredraft.catalog.recipe_file import read_bytes
from foredraft.catalog.recipe_folders import BrokenRecipe
from foredraft.catalog.validation import FieldError

# A user's own, and those of the Linux services.
_USUAL = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")
_REGISTRY = "registry.ollama.ai"


def ollama_models() -> Iterator[Found | BrokenRecipe]:
    named = os.environ.get("OLLAMA_MODELS", "").strip("\"' ")
    stores = [absolute_path(store, Path()) for store in ([named] if named else _USUAL)]
    for store in {os.path.realpath(store): store for store in stores}.values():
        for manifest in _manifests(store / "manifests"):
            try:
                yield from _read(manifest)
            except FieldError as fault:
                yield BrokenRecipe(manifest, f"{manifest}: it, or a blob that it lists, {fault}")
            except MISSHAPEN:
                yield BrokenRecipe(manifest, f"{manifest} is damaged. Pull it again with Ollama.")


def _manifests(folder: Path) -> list[Path]:
    """Each is HOST/NAMESPACE/MODEL/TAG."""
    # Another user's store may be closed to this one.
    found = folder.glob("[!.]*/[!.]*/[!.]*/[!.]*") if os.access(folder, os.R_OK) else ()
    return sorted(filter(os.path.isfile, found))


def _read(manifest: Path) -> Iterator[Found]:
    """Nothing for a model that runs in Ollama's cloud, or that is not a GGUF."""
    blobs = blobs_of(manifest)
    if not blobs["model"]:
        return
    host, namespace, model, tag = manifest.parts[-4:]
    name = f"{host}/{namespace}/{model}"
    if host == _REGISTRY:
        name = model if namespace == "library" else f"{namespace}/{model}"
    modelfile = Modelfile(
        adapters=(f"{manifest}#adapter", *map(str, blobs["adapter"][1:]))
        if blobs["adapter"]
        else (),
        has_template=bool(blobs["template"]),
        has_messages=bool(blobs["messages"]),
    )
    for blob in blobs["params"]:
        modelfile = replace(modelfile, parameters=dict(json.loads(read_bytes(blob))))
    for blob in blobs["system"]:
        modelfile = replace(modelfile, system=read_bytes(blob).decode())
    yield Found(
        "ollama",
        f"{name}:{tag}",
        blobs["model"][0],
        f"{manifest}#model",
        aliases=(name,) if tag == "latest" else (),
        projector=Path(f"{manifest}#projector") if blobs["projector"] else None,
        settings=modelfile.settings(),
        warnings=modelfile.warnings(),
        dropped=modelfile.dropped(),
    )
