"""A Llama model's hyperparameters, from config.json to GGUF metadata."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

_ARCHITECTURES = {"llamaforcausallm", "mistralforcausallm"}


@dataclass(frozen=True)
class LlamaShape:
    vocabulary: int
    context: int
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_output: bool
    rope_base: float
    rope_type: str
    rope: dict[str, Any]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LlamaShape":
        """Raises ValueError for a model that llama.cpp's Llama graph would compute wrongly."""
        name = (config.get("architectures") or ["unknown"])[0]
        if name.lower() not in _ARCHITECTURES or "draft_vocab_size" in config:
            raise ValueError(f"its architecture is {name}, and only plain Llama models convert")
        if config.get("quantization_config"):
            raise ValueError("its weights are already quantized")
        if config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"it uses the activation {config['hidden_act']}")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        if rope_type not in ("default", "linear", "llama3") or config.get("rope_interleaved"):
            raise ValueError(f"its rotary embedding ({rope_type}) is not supported")
        heads = config["num_attention_heads"]
        context = config.get("max_position_embeddings", 2048)
        return cls(
            vocabulary=config["vocab_size"],
            # The Llama graph has no sliding window; it is exact up to the window's length.
            context=min(context, config.get("sliding_window") or context),
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            feed_forward=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            tied_output=config.get("tie_word_embeddings", False),
            rope_base=rope.get("rope_theta", config.get("rope_theta", 10000.0)),
            rope_type=rope_type,
            rope=rope,
        )

    def write(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocabulary)
        writer.add_context_length(self.context)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_base)
        if self.rope_type == "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope["factor"])

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3 slows the low frequencies by `factor`, keeps the high, and blends between."""
        if self.rope_type != "llama3":
            return None
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = self.rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
        kept = np.interp(turns, [low, high], [0.0, 1.0])
        return np.asarray(1 / (kept + (1 - kept) / self.rope["factor"]), dtype=np.float32)
