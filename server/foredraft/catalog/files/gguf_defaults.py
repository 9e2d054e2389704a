"""What a GGUF says about how to run it, for the settings that its recipe leaves out."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from foredraft.catalog.validation import FieldError, validated
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import GgufHeader, read_model_header
from foredraft.contracts.recipe import Recipe, SamplingConfig, Task

_PREFIX = "general.sampling."
_SAMPLING = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
    **{key: key for key in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{key: key for key in ("mirostat", "mirostat_tau", "mirostat_eta")},
}
# Values of llama.cpp's llama_pooling_type.
_POOLED, _RANKED = (1, 2, 3), 4


@dataclass(frozen=True)
class GgufDefaults:
    sampling: dict[str, Any] = field(default_factory=dict)
    task: Task = "generate"
    has_mtp_layers: bool = False
    dropped: tuple[str, ...] = ()

    def under(self, recipe: Recipe) -> Recipe:
        given = recipe.sampling.model_fields_set
        sampling = {key: value for key, value in self.sampling.items() if key not in given}
        changes: dict[str, Any] = {"sampling": recipe.sampling.model_copy(update=sampling)}
        if "task" not in recipe.recipe_options.model_fields_set and self.task != "generate":
            changes["recipe_options"] = recipe.recipe_options.model_copy(update={"task": self.task})
        return recipe.model_copy(update=changes)


def defaults_of(path: Path) -> GgufDefaults:
    """A file that cannot be read has none. Opening it says why."""
    try:
        status = path.stat()
        return _read(path, (status.st_ino, status.st_size, status.st_mtime_ns))
    except (OSError, ModelLoadError):
        return GgufDefaults()


@lru_cache(maxsize=256)
def _read(path: Path, _identity: tuple[int, ...]) -> GgufDefaults:
    header = read_model_header(path)
    sampling: dict[str, Any] = {}
    dropped = []
    for key, value in header.metadata.items():
        name = key.removeprefix(_PREFIX)
        if name in _SAMPLING and name != key and value != "":
            # The file's 32-bit 0.6 would otherwise show as 0.6000000238418579.
            given = {_SAMPLING[name]: float(f"{value:.7g}") if isinstance(value, float) else value}
            try:
                sampling |= validated(SamplingConfig, given, "").model_dump(include=set(given))
            except FieldError as fault:
                dropped.append(f"The GGUF's {key} {fault.problem} It is ignored.")
        elif name != key and value:
            dropped.append(f"The GGUF's {key} is not supported, and the model runs without it.")
    has_mtp_layers = any(".nextn." in name for name in header.tensors)
    return GgufDefaults(sampling, _task(header), has_mtp_layers, tuple(dropped))


def _task(header: GgufHeader) -> Task:
    pooling = header.setting("pooling_type")
    if pooling in _POOLED:
        return "embed"
    # Rerankers that llama.cpp converted name no pooling.
    is_encoder = "bert" in header.architecture and not header.setting("attention.causal")
    scores = not header.tensors.keys().isdisjoint({"cls.weight", "cls.output.weight"})
    if pooling == _RANKED or (is_encoder and scores):
        return "rerank"
    return "embed" if is_encoder else "generate"
