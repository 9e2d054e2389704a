"""The keys that Lemonade writes into its recipes, its exports and its list of models."""

from pathlib import Path
from typing import Any

from foredraft.catalog.checkpoint import HubCheckpoint, checkpoint_at, parse_checkpoint
from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.validation import text_of

_HUB = "downloads come from Hugging Face"
_COLLECTIONS = "it belongs to Lemonade's collections"
_EVICTION = "pinned, idle_unload_seconds and the server's limits decide what is unloaded"
# Why each is ignored.
_TOP = {
    "source": _HUB,
    "registry_source": _HUB,
    "hf_load": "Foredraft downloads the files itself",
    "image_defaults": "no images are generated",
    "cloud_provider": "models run on this machine",
    "system_prompt": 'a recipe calls it "system"',
    **dict.fromkeys(("components", "models", "routing", "version"), _COLLECTIONS),
}
_OPTIONS = {
    "llamacpp_backend": "the back end is chosen at install time",
    "merge_args": "there are no global flags to merge",
    **dict.fromkeys(("auto_evict", "evict_weight_factor"), _EVICTION),
    **dict.fromkeys(("evict_idle_timeout", "downsize_idle_timeout"), _EVICTION),
}
TOP_KEYS = ("id", "checkpoint", "recipe", "size", "mmproj", "suggested", *_TOP)
OPTION_KEYS = ("llamacpp_args", "llamacpp_device", "pinned", *_OPTIONS)


def ignored(top: dict[str, Any], options: dict[str, Any]) -> Layer:
    warnings, dropped = [], []
    for prefix, section, reasons in (("", top, _TOP), ("recipe_options.", options, _OPTIONS)):
        for key, reason in reasons.items():
            value = section.get(key)
            if value and (reason, value) != (_HUB, "huggingface"):
                warnings.append(f"{prefix}{key}: ignored, since {reason}.")
                if key == "system_prompt" or (key, value) == ("llamacpp_backend", "cpu"):
                    dropped.append(warnings[-1])
    return Layer(warnings=tuple(warnings), dropped=tuple(dropped))


def projector(name: object, main: object, folder: Path) -> str:
    """The top-level `mmproj` names a file of the model's own repository or folder."""
    file = text_of(name, "mmproj")
    model = parse_checkpoint(checkpoint_at(main or "", "checkpoints.main", folder))
    if not isinstance(model, HubCheckpoint):
        return checkpoint_at(file, "mmproj", model.parent)
    is_whole = ":" in file or file.startswith(("/", ".", "~"))
    return checkpoint_at(file if is_whole else f"{model.repo}:{file}", "mmproj", folder)
