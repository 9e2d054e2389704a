"""Reads the values of recipe_options, as people and llama.cpp write them, into one spelling."""

import re
from pathlib import Path
from typing import Any, get_args

from foredraft.catalog.checkpoint import absolute_path, checkpoint_at
from foredraft.catalog.validation import FieldError, choice_of, section_of, shown
from foredraft.contracts.recipe import CacheType, LoraConfig, Pooling, RopeScaling, SplitMode, Task

_WHERE = "recipe_options"
_CHOICES = {
    "cache_type_k": get_args(CacheType),
    "cache_type_v": get_args(CacheType),
    "kernels": ("auto", "stock"),
    "split_mode": get_args(SplitMode),
    "rope_scaling": get_args(RopeScaling),
    "task": get_args(Task),
    "pooling": get_args(Pooling),
}
# What, besides "auto", leaves the choice to the engine.
_AUTOMATIC = {
    **dict.fromkeys(("ctx_size", "threads"), ("0", "-1")),
    **dict.fromkeys(("gpu_layers", "draft_gpu_layers", "idle_unload_seconds"), ("-1",)),
    **dict.fromkeys(("rope_freq_base", "rope_freq_scale", "yarn_orig_ctx"), ("0", "0.0")),
    **dict.fromkeys(
        ("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"), ("-1", "-1.0")
    ),
    **dict.fromkeys(
        ("draft_device", "flash_attn", "batch_invariant", "static_shapes", "cpu_moe_layers"), ()
    ),
    **dict.fromkeys(("mmap", "expert_cache_mb", "expert_cache_cpu_share"), ()),
    "device": ("",),
}
# What each item of a list should look like.
_FORMS = {
    "tensor_overrides": (r".+=[^=]+", "PATTERN=BUFFER_TYPE, such as exps=CPU"),
    "rpc_servers": (r"[^\s,]+:[0-9]{1,5}", "HOST:PORT"),
}
_TASK_LABELS = {"reranking": "rerank", "embeddings": "embed"}
_ALL_LAYERS = 999


def normalize_options(
    options: dict[str, Any], folder: Path, labels: list[str], *, is_bare: bool
) -> None:
    """`is_bare` is for a checkpoint that was named without a recipe."""
    normalize_auto(options)
    for key, choices in _CHOICES.items():
        if options.get(key) is not None:
            options[key] = choice_of(options[key], f"{_WHERE}.{key}", choices)
    _normalize_placement(options)
    if isinstance(template := options.get("chat_template"), str):
        options["chat_template"] = template_at(template, folder)
    if options.get("lora") is not None:
        options["lora"] = _adapters(options["lora"], folder)
    if options.get("mmproj_auto") is None:
        options["mmproj_auto"] = is_bare or "vision" in labels
    if options.get("pooling") == "rank":
        options["task"] = "rerank"
    elif options.get("task") is None:
        labelled = (task for label, task in _TASK_LABELS.items() if label in labels)
        options["task"] = next(labelled, "embed" if options.get("pooling") else None)


def normalize_auto(fields: dict[str, Any]) -> None:
    for key in fields.keys() & _AUTOMATIC.keys():
        word = str(fields[key]).strip().lower()
        if word == "auto" or word in _AUTOMATIC[key]:
            fields[key] = None
        elif word == "all" and key.endswith("_layers"):
            fields[key] = _ALL_LAYERS if key.endswith("gpu_layers") else word
        elif isinstance(fields[key], str):
            fields[key] = fields[key].strip()


def listed(text: str) -> list[str]:
    """Splits at commas, but not at the one in a regular expression's {1,2}."""
    return [item.strip() for item in re.split(r",(?![0-9]*\})", text) if item.strip()]


def is_template_file(template: str) -> bool:
    return not ("{{" in template or "{%" in template or template == "chatml")


def template_at(template: str, folder: Path) -> str | None:
    if template.strip().lower() == "chatml":
        return "chatml"
    if not is_template_file(template):
        return template
    if not template.isprintable():
        raise FieldError(f"{_WHERE}.chat_template", "is neither Jinja nor a path.")
    return str(absolute_path(template, folder)) if template else None


def _normalize_placement(options: dict[str, Any]) -> None:
    if isinstance(split := options.get("tensor_split"), str):
        options["tensor_split"] = listed(split.replace("/", ","))
    layers = options.get("cpu_moe_layers")
    if layers not in (None, "all") and not re.fullmatch(r"[0-9]{1,9}(\.0)?", str(layers)):
        problem = f'is {shown(layers)}, but should be a number of layers, or "all".'
        raise FieldError(f"{_WHERE}.cpu_moe_layers", problem)
    for key, (pattern, form) in _FORMS.items():
        if isinstance(options.get(key), str):
            options[key] = listed(options[key])
        for item in options[key] if isinstance(options.get(key), list) else ():
            if not re.fullmatch(pattern, str(item)):
                raise FieldError(f"{_WHERE}.{key}", f"holds {shown(item)}, but takes {form}.")


def _adapters(value: object, folder: Path) -> list[dict[str, Any]]:
    """A path alone stands for an adapter at full strength."""
    adapters = []
    for index, item in enumerate(value if isinstance(value, list) else [value]):
        where = f"{_WHERE}.lora.{index}"
        given = {"path": item} if isinstance(item, str) else item
        adapter = section_of(given, where, LoraConfig.model_fields)
        if adapter.get("path") is None:
            raise FieldError(f"{where}.path", "is missing. Add it.")
        adapter["path"] = checkpoint_at(adapter["path"], f"{where}.path", folder)
        adapters.append({key: v for key, v in adapter.items() if v is not None})
    return adapters
