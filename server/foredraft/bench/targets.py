"""What is compared: a server, and the fields that its requests carry."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from foredraft.bench.client import Server
from foredraft.bench.files import parse_json
from foredraft.catalog.overrides import override_speculation
from foredraft.contracts.errors import BenchError, InvalidRequestError
from foredraft.contracts.recipe import SpeculativeConfig

# Ends the label of the target that reads what the learned drafter knows.
LEARNED = "+learning"
_LABELLED = re.compile(r"([^={]+)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Target:
    label: str
    server: Server
    # Laid over each request. None removes a field.
    fields: Mapping[str, Any] = field(default_factory=dict)


def labelled(texts: Sequence[str], option: str) -> dict[str, str]:
    """Reads `LABEL=VALUE`s. A value without a label is its own."""
    values: dict[str, str] = {}
    for text in texts:
        match = _LABELLED.fullmatch(text)
        label, value = match.groups() if match else (text, text)
        if label in values:
            raise BenchError(f"{option} gives the label {label!r} twice.")
        values[label] = value
    return values


def parse_configs(texts: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each `speculative_config` by label, from JSON or from drafters' names joined by `+`."""
    configs = {}
    for label, value in labelled(texts, "--config").items():
        if value.lstrip().startswith("{"):
            configs[label] = _json_object(value, f"--config {label}")
        else:
            configs[label] = {"spec_type": value.split("+") if "+" in value else value}
        try:
            override_speculation(SpeculativeConfig(), configs[label])
        except InvalidRequestError as error:
            raise BenchError(f"--config {label}: {error}") from error
    return configs


def parse_extras(texts: Sequence[str], labels: Collection[str]) -> dict[str, dict[str, Any]]:
    """Request fields by label, from `LABEL=JSON`. JSON with no label goes to all."""
    extras: dict[str, dict[str, Any]] = {label: {} for label in labels}
    for text in texts:
        match = _LABELLED.fullmatch(text)
        if match:
            _require_label(match[1], labels, "--extra")
        for label in [match[1]] if match else labels:
            extras[label] |= _json_object(match[2] if match else text, "--extra")
    return extras


def key_for(label: str, keys: Sequence[str], labels: Collection[str]) -> str | None:
    """From `LABEL=KEY`, or else from a key that starts with no label."""
    shared = None
    for text in keys:
        owner, separator, key = text.partition("=")
        if separator and owner == label:
            return key
        if not (separator and owner in labels):
            shared = text
    return shared


def baseline_among(labels: Sequence[str], chosen: str | None) -> str:
    if chosen is not None:
        _require_label(chosen, labels, "--baseline")
    return chosen or labels[0]


def _require_label(label: str, labels: Collection[str], option: str) -> None:
    if label not in labels:
        raise BenchError(f"{option} names {label!r}, but the labels are: {', '.join(labels)}.")


def _json_object(text: str, origin: str) -> dict[str, Any]:
    value = parse_json(text, origin)
    if not isinstance(value, dict):
        raise BenchError(f"{origin} must be a JSON object.")
    return value
