"""Download, convert, quantize. Only a finished and checked file gets the final name."""

import errno
import glob
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from foredraft.catalog.conversion.bert import BertShape
from foredraft.catalog.conversion.llama import LlamaShape
from foredraft.catalog.conversion.tokenizer import tokenizer_of
from foredraft.catalog.conversion.weights import ReadDocument, Shape, read_tensors, write_gguf
from foredraft.catalog.files.store import scratch_folder
from foredraft.catalog.hub import Repository, require_space
from foredraft.catalog.progress import OnProgress, Progress
from foredraft.contracts.errors import DownloadError
from foredraft.contracts.gguf_header import read_header
from foredraft.llama.quantize import BITS_PER_WEIGHT, quantize
from foredraft.platform.atomic import publish

_SHAPES: dict[str, Callable[[dict[str, Any], ReadDocument], Shape]] = {
    "LlamaForCausalLM": LlamaShape.from_config,
    "MistralForCausalLM": LlamaShape.from_config,
    "GraniteMoeForCausalLM": LlamaShape.granite_moe,
    "SmolLM3ForCausalLM": LlamaShape.smollm3,
    "BertModel": BertShape.from_config,
    "BertForSequenceClassification": BertShape.from_config,
}
_INDEX = "model.safetensors.index.json"
_REQUIRED = ("config.json", "tokenizer.json")
_OPTIONAL = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json", _INDEX)


def convert(repo: Repository, quant: str, destination: Path, on_progress: OnProgress) -> None:
    """The caller holds the destination's lock."""
    for stale in destination.parent.glob(f".{glob.escape(destination.stem)}.*.partial"):
        shutil.rmtree(stale, ignore_errors=True)
    scratch = scratch_folder(destination)
    scratch.mkdir()
    try:
        finished = _build(repo, quant, scratch, on_progress)
        read_header(finished)
        publish(finished, destination)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        reason = error if isinstance(error, ValueError) else f"its files are malformed ({error!r})"
        raise DownloadError(
            f"{repo.name} has no {quant} GGUF, and cannot be converted: {reason}. "
            "Name a repository that publishes GGUF files."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _build(repo: Repository, quant: str, scratch: Path, on_progress: OnProgress) -> Path:
    if quant not in BITS_PER_WEIGHT:
        raise ValueError(f"the types that can be made here are {', '.join(BITS_PER_WEIGHT)}")
    for name in _REQUIRED:
        if name not in repo.files:
            raise ValueError(f"it has no {name}")
    # Whatever can be refused is refused before the weights are downloaded.
    folder = repo.download(["config.json"])[0].parent
    shape = shape_of(
        _read_json(folder / "config.json"),
        lambda name: _read_json(repo.download([name])[0]) if name in repo.files else None,
    )
    repo.download([name for name in (*_REQUIRED, *_OPTIONAL) if name in repo.files])
    tokenizer = tokenizer_of(_read_json(folder / "tokenizer.json"), shape.vocabulary)
    tensors = read_tensors(repo.download(_shard_names(repo, folder)), shape)

    weights = sum(tensor.weights for tensor in tensors)
    needed = sum(tensor.size for tensor in tensors) + weights * BITS_PER_WEIGHT[quant] // 8
    require_space(scratch.parent, needed, f"converting {repo.name}")
    label = repo.name.split("/")[1]
    lossless, finished = scratch / "lossless", scratch / "quantized"
    write_gguf(lossless, label, shape, tokenizer, folder, tensors, on_progress)
    try:
        quantize(
            lossless,
            finished,
            quant,
            lambda done, total: on_progress(Progress("quantize", f"{label} {quant}", done, total)),
        )
    except DownloadError as error:
        # llama.cpp reports a failed write without its cause.
        if shutil.disk_usage(scratch).free < 1 << 20:
            raise OSError(errno.ENOSPC, "No space left on device") from error
        raise
    return finished


def _shard_names(repo: Repository, folder: Path) -> list[str]:
    names = ["model.safetensors"]
    if _INDEX in repo.files:
        names = sorted(set(_read_json(folder / _INDEX)["weight_map"].values()))
    for name in names:
        if name not in repo.files:
            raise ValueError(f"it has no {name}")
    return names


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"its {path.name} is not JSON ({error})") from error


def shape_of(config: dict[str, Any], read_document: ReadDocument) -> Shape:
    """Raises ValueError for a model that llama.cpp would compute wrongly."""
    name = (config.get("architectures") or ["unknown"])[0]
    build = next((build for known, build in _SHAPES.items() if known.lower() == name.lower()), None)
    if build is None:
        raise ValueError(f"its architecture is {name}, and only {', '.join(_SHAPES)} convert")
    if config.get("quantization_config"):
        raise ValueError("its weights are already quantized")
    return build(config, read_document)
