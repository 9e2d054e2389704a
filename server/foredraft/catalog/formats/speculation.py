"""Reads a speculative_config, in our spelling or vLLM's, into our keys and values."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from foredraft.catalog.formats.llamacpp_flags import MODEL_DRAFTERS
from foredraft.catalog.validation import FieldError, choice_of, dotted, section_of, shown
from foredraft.contracts.recipe import (
    MODEL_SPEC_TYPES,
    DrafterConfig,
    Schedule,
    SpecType,
    SpeculativeConfig,
)

VLLM_KEYS = {
    "method": "spec_type",
    "model": "draft_model",
    "num_speculative_tokens": "draft_max",
    "prompt_lookup_min": "ngram_size_n",
    "prompt_lookup_max": "ngram_size_n",
}
VLLM_METHODS = {
    "ngram": "ngram-simple",
    "ngram_gpu": "ngram-simple",
    "draft_model": "draft-simple",
    "mtp": "draft-mtp",
    "eagle3": "draft-eagle3",
    "dflash": "draft-dflash",
    "dspark": "draft-dspark",
    "medusa": "draft-medusa",
}
# They tune vLLM's own machinery, and a draft decides no token, so none changes the answer.
VLLM_IGNORED = (
    "attention_backend", "code_revision", "disable_by_batch_size", "disable_logprobs",
    "disable_padded_drafter_batch", "draft_load_config", "draft_sample_method",
    "draft_tensor_parallel_size", "enforce_eager", "max_model_len", "moe_backend",
    "parallel_drafting", "quantization", "rejection_sample_method", "revision",
    "speculative_token_tree", "suffix_decoding_max_cached_requests",
    "suffix_decoding_max_spec_factor", "suffix_decoding_max_tree_depth",
    "suffix_decoding_min_token_prob", "synthetic_acceptance_length", "synthetic_acceptance_rate",
    "synthetic_acceptance_rates", "tensor_parallel_size", "use_local_argmax_reduction",
    "acceptance_method", "disable_log_stats", "disable_mqa_scorer", "posterior_alpha",
    "posterior_threshold",
)  # fmt: skip
KEYS = (*SpeculativeConfig.model_fields, *VLLM_KEYS, *VLLM_IGNORED)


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
            raise FieldError(
                where,
                f"sets {name} to {shown(value)}, but it is also set to {shown(fields[name])}. "
                "Keep one of them.",
            )


def drafters_named(names: Iterable[object], where: str) -> list[str]:
    return list(dict.fromkeys(_drafter(name, where) for name in names))


def place_flag_bounds(fields: dict[str, Any], flagged: Iterable[tuple[str, str]]) -> list[str]:
    """Settles the (drafter, key) pairs that flags set, once `spec_type` is known. Gives warnings.

    A lone drafter's become the shared settings, which is where a user looks for them.
    """
    drafters = fields.get("drafters") or {}
    chosen = fields.get("spec_type") or "auto"
    chosen = [chosen] if isinstance(chosen, str) else chosen
    runnable = get_args(SpecType) if "auto" in chosen else chosen
    warnings = []
    for owner, key in flagged:
        value, names = drafters[owner].pop(key), [owner]
        if owner == MODEL_DRAFTERS:
            names = [name for name in runnable if name in MODEL_SPEC_TYPES]
        if not names:
            warnings.append(f"The {key} flag of draft models is ignored, since none is chosen.")
        for name in names:
            drafters[name] = drafters.get(name) or {}
            settings = fields if chosen == [name] else drafters[name]
            if settings is fields or key not in settings:
                settings[key] = value
    fields["drafters"] = {name: own for name, own in drafters.items() if own}
    return warnings


def _check_lookup_range(least: object, most: object, where: str) -> None:
    if most is None or not isinstance(least, int):
        return
    if not isinstance(most, int) or most < least:
        raise FieldError(
            dotted(where, "prompt_lookup_max"),
            f"is {shown(most)}, but should be a number of at least prompt_lookup_min ({least}).",
        )


def _value(name: str, value: Any, where: str) -> Any:
    if value is None:
        return None
    if name == "spec_type":
        return _spec_type(value, where)
    if name == "drafters":
        return _own_settings(value, where)
    if name == "schedule":
        return choice_of(value, where, get_args(Schedule))
    if name in ("draft_model", "draft_device") and isinstance(value, str):
        return value.strip() or None
    return value


def _own_settings(value: object, where: str) -> dict[str, dict[str, Any] | None]:
    """A null stays, since a patch removes a drafter's settings with it."""
    if not isinstance(value, Mapping):
        raise FieldError(where, f"is {shown(value)}, but should be an object: {{...}}.")
    return {
        _drafter(name, where): None
        if own is None
        else section_of(own, dotted(where, name), DrafterConfig.model_fields)
        for name, own in value.items()
    }


def _spec_type(value: object, where: str) -> str | list[str]:
    if isinstance(value, list | tuple):
        return drafters_named(value, where)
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
