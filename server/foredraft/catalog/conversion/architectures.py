"""Picks the converter for a repository's config.json."""

from collections.abc import Callable
from typing import Any

from foredraft.catalog.conversion.bert import BertShape
from foredraft.catalog.conversion.llama import LlamaShape
from foredraft.catalog.conversion.weights import ReadDocument, Shape

_SHAPES: dict[str, Callable[[dict[str, Any], ReadDocument], Shape]] = {
    "LlamaForCausalLM": LlamaShape.from_config,
    "MistralForCausalLM": LlamaShape.from_config,
    "GraniteMoeForCausalLM": LlamaShape.granite_moe,
    "SmolLM3ForCausalLM": LlamaShape.smollm3,
    "BertModel": BertShape.from_config,
    "BertForSequenceClassification": BertShape.from_config,
}


def shape_of(config: dict[str, Any], read_document: ReadDocument) -> Shape:
    """Raises ValueError for a model that llama.cpp would compute wrongly."""
    name = (config.get("architectures") or ["unknown"])[0]
    build = next((build for known, build in _SHAPES.items() if known.lower() == name.lower()), None)
    if build is None:
        raise ValueError(f"its architecture is {name}, and only {', '.join(_SHAPES)} convert")
    if config.get("quantization_config"):
        raise ValueError("its weights are already quantized")
    return build(config, read_document)
