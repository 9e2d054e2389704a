"""What a GGUF's header says: what the file is for, and how to run it where its recipe is silent."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from foredraft.catalog.validation import FieldError, validated
from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import GgufHeader, read_header, read_model_header
from foredraft.contracts.recipe import Recipe, SamplingConfig, Task

Kind = Literal["model", "head", "projector", "adapter", "imatrix", "unreadable"]

_NOT_A_MODEL: dict[Kind, str] = {
    "head": "is a draft head, not a model. Choose it as the draft of the model it was trained for.",
    "projector": "is an image projector, not a model. Name it as checkpoints.mmproj of its model.",
    "adapter": "is a LoRA adapter, not a model. Name it in recipe_options.lora of its model.",
    "imatrix": "is an importance matrix, not a model.",
}
_DECLARED: dict[str, Kind] = {"mmproj": "projector", "adapter": "adapter", "imatrix": "imatrix"}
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
class GgufFacts:
    kind: Kind
    # Why it cannot be a recipe's main checkpoint.
    problem: str | None = None
    architecture: str = ""
    task: Task = "generate"
    has_experts: bool = False
    has_mtp_layers: bool = False
    # The weights that one token reads: of the routed experts, only those that it is sent to.
    active_bytes: int = 0
    parameters: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()

    def under(self, recipe: Recipe) -> Recipe:
        given = recipe.sampling.model_fields_set
        sampling = {key: value for key, value in self.sampling.items() if key not in given}
        changes: dict[str, Any] = {"sampling": recipe.sampling.model_copy(update=sampling)}
        if "task" not in recipe.recipe_options.model_fields_set and self.task != "generate":
            changes["recipe_options"] = recipe.recipe_options.model_copy(update={"task": self.task})
        return recipe.model_copy(update=changes)


def facts_of(path: Path, *, brief: bool = False) -> GgufFacts:
    """Read once for each version of the file.

    `brief` is for listings. It skips megabytes of vocabulary and whatever follows them, so it
    counts no weights and does not notice that a file is cut short.
    """
    try:
        status = path.stat()
        return _read(path, brief, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        return GgufFacts("unreadable", f"Cannot read {path}: {error.strerror}.")


@lru_cache(maxsize=8192)
def _read(path: Path, brief: bool, _version: tuple[int, ...]) -> GgufFacts:
    try:
        header = read_header(path, brief=True) if brief else read_model_header(path)
        if brief and _is_encoder(header) and header.setting("pooling_type") is None:
            header = read_model_header(path)
    except ModelLoadError as error:
        if isinstance(error.__cause__, OSError):
            # It may pass, so it must not be remembered.
            raise error.__cause__ from None
        return GgufFacts("unreadable", str(error))
    kind, tensors = _kind(header), header.tensors
    expert_bytes = sum(tensor.size for name, tensor in tensors.items() if "_exps." in name)
    used, count = header.setting("expert_used_count"), header.setting("expert_count")
    has_experts = isinstance(used, int) and isinstance(count, int) and count > 0
    idle_bytes = expert_bytes * (count - used) // count if has_experts else 0
    return GgufFacts(
        kind,
        f"{path.name} {_NOT_A_MODEL[kind]}" if kind in _NOT_A_MODEL else None,
        header.architecture,
        _task(header),
        has_experts or expert_bytes > 0,
        header.has_mtp_layers if tensors else bool(header.setting("nextn_predict_layers")),
        sum(tensor.size for tensor in tensors.values()) - idle_bytes,
        sum(math.prod(tensor.shape) for tensor in tensors.values()),
        *_sampling(header),
    )


def _kind(header: GgufHeader) -> Kind:
    if header.architecture == "clip":
        return "projector"
    plain: Kind = "head" if header.is_head else "model"
    return _DECLARED.get(str(header.metadata.get("general.type")), plain)


def _sampling(header: GgufHeader) -> tuple[dict[str, Any], tuple[str, ...]]:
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
    return sampling, tuple(dropped)


def _is_encoder(header: GgufHeader) -> bool:
    return "bert" in header.architecture and not header.setting("attention.causal")


def _task(header: GgufHeader) -> Task:
    pooling = header.setting("pooling_type")
    if pooling in _POOLED:
        return "embed"
    # Rerankers that llama.cpp converted name no pooling.
    scores = not header.tensors.keys().isdisjoint({"cls.weight", "cls.output.weight"})
    if pooling == _RANKED or (_is_encoder(header) and scores):
        return "rerank"
    return "embed" if _is_encoder(header) else "generate"
