"""Reads a speculative_config, in our spelling or vLLM's, into our keys and values."""

from collections.abc import Mapping
from typing import Any, get_args

from foredraft.catalog.faults import KeyFault, choice_of, dotted, section_of, shown
from foredraft.contracts.recipe import Schedule, SpecType, SpeculativeConfig

VLLM_KEYS = {
    "method": "spec_type",
    "model": "draft_model",
    "num_speculative_tokens": "draft_max",
    "prompt_lookup_min": "ngram_size_n",
    "prompt_lookup_max": "ngram_size_n",
}
VLLM_METHODS = {
    "ngram": "ngram-simple",
    "draft_model": "draft-simple",
    "mtp": "draft-mtp",
    "eagle3": "draft-eagle3",
    "dflash": "draft-dflash",
    "dspark": "draft-dspark",
    "medusa": "draft-medusa",
}
KEYS = (*SpeculativeConfig.model_fields, *VLLM_KEYS)


def read_speculation(value: object, where: str) -> dict[str, Any]:
    given = section_of(value, where, KEYS)
    # vLLM drafts from any match of at least the minimum, so that is the length to look up.
    if given.get("prompt_lookup_min") is not None:
        _check_lookup_range(given["prompt_lookup_min"], given.pop("prompt_lookup_max", None), where)
    if given.get("model") in ("ngram", "[ngram]"):
        del given["model"]
        given.setdefault("method", "ngram")
    fields: dict[str, Any] = {}
    for key, item in given.items():
        name = VLLM_KEYS.get(key, key)
        merge_agreeing(fields, {name: _value(name, item, dotted(where, key))}, dotted(where, key))
    return fields


def merge_agreeing(fields: dict[str, Any], more: Mapping[str, Any], where: str) -> None:
    """Two spellings of one setting may both be present only if they say the same."""
    for name, value in more.items():
        if fields.get(name) is None:
            fields[name] = value
        elif value is not None and value != fields[name]:
            raise KeyFault(
                where,
                f"sets {name} to {shown(value)}, but it is also set to {shown(fields[name])}. "
                "Keep one of them.",
            )


def _check_lookup_range(least: object, most: object, where: str) -> None:
    if most is None or not isinstance(least, int):
        return
    if not isinstance(most, int) or most < least:
        raise KeyFault(
            dotted(where, "prompt_lookup_max"),
            f"is {shown(most)}, but should be a number of at least prompt_lookup_min ({least}).",
        )


def _value(name: str, value: Any, where: str) -> Any:
    if value is None:
        return None
    if name == "spec_type":
        return _spec_type(value, where)
    if name == "schedule":
        return choice_of(value, where, get_args(Schedule))
    if name in ("draft_model", "draft_device") and isinstance(value, str):
        return value.strip() or None
    return value


def _spec_type(value: object, where: str) -> str | list[str]:
    if isinstance(value, list | tuple):
        return list(dict.fromkeys(_drafter(item, where) for item in value))
    if isinstance(value, str) and "," in value:
        return _spec_type(value.split(","), where)
    return _drafter(value, where)


def _drafter(value: object, where: str) -> str:
    if isinstance(value, str):
        word = value.strip().lower().replace("-", "_")
        if word.endswith("_mtp"):
            return "draft-mtp"
        if word in VLLM_METHODS:
            return VLLM_METHODS[word]
    return choice_of(value, where, get_args(SpecType))
