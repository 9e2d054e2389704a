"""Lays a request's fields over its recipe's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.formats.speculation import VLLM_IGNORED, VLLM_KEYS, read_speculation
from foredraft.catalog.validation import FieldError, validated
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig

_SECTION = "speculative_config"
_FIXED_AT_LOAD = ("draft_model", "draft_device", "draft_gpu_layers")
# Processors run installed code, which only the recipe may choose. Each dialect has its own
# name and rules for max_tokens and stop.
_REQUEST_SAMPLING = frozenset(SamplingConfig.model_fields) - {"processors", "max_tokens", "stop"}


def override_speculation(
    base: SpeculativeConfig, given: Mapping[str, Any] | None
) -> SpeculativeConfig:
    if given is None:
        return base
    with _as_request_error():
        fields = {k: v for k, v in read_speculation(given, _SECTION).items() if v is not None}
        for key, value in given.items():
            name = VLLM_KEYS.get(key, key)
            if value is not None and name in _FIXED_AT_LOAD and name in fields:
                raise FieldError(
                    f"{_SECTION}.{key}",
                    "a request cannot name a path or a device. Set it in the recipe.",
                )
            if key in VLLM_IGNORED and value is not None:
                raise FieldError(f"{_SECTION}.{key}", "is vLLM's, and has no meaning here.")
        fields["drafters"] = _drafters(base, fields)
        # A bound that the request moves takes the recipe's other bound along.
        least, most = fields.get("draft_min"), fields.get("draft_max")
        if least is None and isinstance(most, int) and most >= 0:
            fields["draft_min"] = min(base.draft_min, most)
        if most is None and isinstance(least, int):
            fields["draft_max"] = max(base.draft_max, least)
        return validated(SpeculativeConfig, {**dict(base), **fields}, _SECTION)


def _drafters(base: SpeculativeConfig, fields: dict[str, Any]) -> dict[str, Any]:
    """A request's shared setting holds for every drafter, over the recipe's own for it."""
    own = {name: config.model_dump(exclude_none=True) for name, config in base.drafters.items()}
    if isinstance(most := fields.get("draft_max"), int) and most >= 0:
        for settings in own.values():
            if settings.get("draft_min", 0) > most:
                settings["draft_min"] = most
    merged = Layer.of({_SECTION: {"drafters": own}}).under(Layer.of({_SECTION: fields}))
    drafters = merged.document()[_SECTION].get("drafters", {})
    return {name: settings for name, settings in drafters.items() if settings}


def override_sampling(base: SamplingConfig, given: Mapping[str, Any]) -> SamplingConfig:
    """`given` may be a whole request: nulls, and keys that are not about sampling, are skipped."""
    fields = {key: given[key] for key in _REQUEST_SAMPLING if given.get(key) is not None}
    if not fields:
        return base
    with _as_request_error():
        kept = {key: getattr(base, key) for key in base.model_fields_set}
        return validated(SamplingConfig, kept | fields, "")


@contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except FieldError as fault:
        raise InvalidRequestError(str(fault), fault.key) from None
