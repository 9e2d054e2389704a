"""What a GGUF is for, going by its header, and which of a recipe's own files are gone."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foredraft.catalog.catalog import Catalog
from foredraft.catalog.checkpoint import parse_checkpoint
from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.gguf_header import GgufHeader, read_model_header
from foredraft.contracts.recipe import Recipe

Kind = Literal["model", "head", "projector", "adapter", "imatrix", "unreadable"]

_NOT_A_MODEL: dict[Kind, str] = {
    "head": "is a draft head, not a model. Choose it as the draft of the model it was trained for.",
    "projector": "is an image projector, not a model. Name it as checkpoints.mmproj of its model.",
    "adapter": "is a LoRA adapter, not a model. Name it in recipe_options.lora of its model.",
    "imatrix": "is an importance matrix, not a model.",
}


@dataclass(frozen=True)
class FileFacts:
    kind: Kind
    architecture: str = ""
    has_experts: bool = False
    # The weights that one token reads: of the routed experts, only those that it is sent to.
    active_bytes: int = 0
    # Why it cannot be a recipe's main checkpoint.
    problem: str | None = None


def facts_of(path: Path) -> FileFacts:
    """Blocks for as long as the header takes to read, once for each version of the file."""
    try:
        status = path.stat()
        return _facts_of(path, (status.st_size, status.st_ctime_ns))
    except OSError as error:
        return FileFacts("unreadable", problem=f"Cannot read {path}: {error.strerror}.")


def require_model(path: Path) -> None:
    if problem := facts_of(path).problem:
        raise InvalidRequestError(problem, "checkpoints.main")


def running_draft(recipe: Recipe) -> str | None:
    """None also for a draft model that is attached, but that no chosen drafter runs."""
    config = recipe.speculative_config
    runs = any(name == "auto" or name.startswith("draft-") for name in config.spec_types)
    return config.draft_model if runs else None


def checkpoints_of(recipe: Recipe) -> list[str]:
    others = [recipe.checkpoints.mmproj, running_draft(recipe)]
    others += [adapter.path for adapter in recipe.recipe_options.lora]
    return [recipe.checkpoints.main, *filter(None, others)]


def missing_files(catalog: Catalog, recipe: Recipe) -> list[str]:
    """The files that the recipe names by path, so that no download can bring them back."""
    paths = [name for name in checkpoints_of(recipe) if isinstance(parse_checkpoint(name), Path)]
    return [name for name in paths if catalog.locate_checkpoint(name) is None]


@functools.lru_cache(maxsize=512)
def _facts_of(path: Path, _version: tuple[int, int]) -> FileFacts:
    try:
        header = read_model_header(path)
    except ModelLoadError as error:
        if isinstance(error.__cause__, OSError):
            # It may pass, so it must not be remembered.
            raise error.__cause__ from None
        return FileFacts("unreadable", problem=str(error))
    kind = _kind_of(header)
    problem = f"{path.name} {_NOT_A_MODEL[kind]}" if kind in _NOT_A_MODEL else None
    total = sum(tensor.size for tensor in header.tensors.values())
    experts = sum(tensor.size for name, tensor in header.tensors.items() if "_exps." in name)
    used, count = header.setting("expert_used_count"), header.setting("expert_count")
    is_counted = isinstance(used, int) and isinstance(count, int) and count > 0
    idle = experts * (count - used) // count if is_counted else 0
    return FileFacts(kind, header.architecture, experts > 0, total - idle, problem)


def _kind_of(header: GgufHeader) -> Kind:
    declared = header.metadata.get("general.type")
    if header.architecture == "clip" or declared == "mmproj":
        return "projector"
    if declared == "adapter":
        return "adapter"
    if declared == "imatrix":
        return "imatrix"
    return "head" if header.is_head else "model"
