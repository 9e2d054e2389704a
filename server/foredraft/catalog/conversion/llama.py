"""Llama models and their near relatives.

Granite's mixture of experts is Llama's graph with four scales. SmolLM3 is Llama's graph without
the rotary embedding in every fourth layer.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from foredraft.catalog.conversion.weights import Metadata, ReadDocument, SourceTensor, gguf_name

_ATTENTION = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm")
_DENSE = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True)
class LlamaShape:
    architecture: MODEL_ARCH
    vocabulary: int
    layers: int
    head_size: int
    tied_output: bool
    rope_base: float
    rope_type: str
    rope: dict[str, Any]
    metadata: Metadata

    @classmethod
    def from_config(cls, config: dict[str, Any], _: ReadDocument) -> "LlamaShape":
        if "draft_vocab_size" in config:
            raise ValueError("it is a draft head, not a whole model")
        if config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"it uses the activation {config['hidden_act']}")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        if rope_type not in ("default", "linear", "llama3") or config.get("rope_interleaved"):
            raise ValueError(f"its rotary embedding ({rope_type}) is not supported")
        heads = config["num_attention_heads"]
        context = config.get("max_position_embeddings", 2048)
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        rope_base = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        metadata: Metadata = {
            GGUFWriter.add_vocab_size: config["vocab_size"],
            # The Llama graph has no sliding window; it is exact up to the window's length.
            GGUFWriter.add_context_length: min(context, config.get("sliding_window") or context),
            GGUFWriter.add_block_count: config["num_hidden_layers"],
            GGUFWriter.add_embedding_length: config["hidden_size"],
            GGUFWriter.add_feed_forward_length: config["intermediate_size"],
            GGUFWriter.add_head_count: heads,
            GGUFWriter.add_head_count_kv: config.get("num_key_value_heads") or heads,
            GGUFWriter.add_key_length: head_size,
            GGUFWriter.add_value_length: head_size,
            GGUFWriter.add_layer_norm_rms_eps: config.get("rms_norm_eps", 1e-6),
            GGUFWriter.add_rope_dimension_count: head_size,
            GGUFWriter.add_rope_freq_base: rope_base,
        }
        if rope_type == "linear":
            metadata[GGUFWriter.add_rope_scaling_type] = RopeScalingType.LINEAR
            metadata[GGUFWriter.add_rope_scaling_factor] = rope["factor"]
        return cls(
            architecture=MODEL_ARCH.LLAMA,
            vocabulary=config["vocab_size"],
            layers=config["num_hidden_layers"],
            head_size=head_size,
            tied_output=config.get("tie_word_embeddings", False),
            rope_base=rope_base,
            rope_type=rope_type,
            rope=rope,
            metadata=metadata,
        )

    @classmethod
    def granite_moe(cls, config: dict[str, Any], read: ReadDocument) -> "LlamaShape":
        shape = cls.from_config(config, read)
        metadata: Metadata = {
            **shape.metadata,
            GGUFWriter.add_expert_count: config["num_local_experts"],
            GGUFWriter.add_expert_used_count: config["num_experts_per_tok"],
            GGUFWriter.add_attention_scale: config.get("attention_multiplier", 1.0),
            GGUFWriter.add_embedding_scale: config.get("embedding_multiplier", 1.0),
            GGUFWriter.add_residual_scale: config.get("residual_multiplier", 1.0),
            GGUFWriter.add_logit_scale: config.get("logits_scaling", 1.0),
        }
        return replace(shape, architecture=MODEL_ARCH.GRANITE_MOE, metadata=metadata)

    @classmethod
    def smollm3(cls, config: dict[str, Any], read: ReadDocument) -> "LlamaShape":
        """llama.cpp's graph reads neither the choice of layers nor Llama 3's frequencies."""
        shape = cls.from_config(config, read)
        layers, interval = range(1, shape.layers + 1), config.get("no_rope_layer_interval", 4)
        # Despite its name, the list has a 1 for each layer that is rotated.
        rotated = config.get("no_rope_layers") or [layer % interval for layer in layers]
        if [bool(each) for each in rotated] != [bool(layer % 4) for layer in layers]:
            raise ValueError("its layers without a rotary embedding are not every fourth")
        if shape.rope_type == "llama3":
            raise ValueError("its rotary embedding (llama3) is not supported")
        return replace(shape, architecture=MODEL_ARCH.SMOLLM3)

    @property
    def _has_experts(self) -> bool:
        return self.architecture == MODEL_ARCH.GRANITE_MOE

    def converted(self, tensor: SourceTensor) -> list[SourceTensor]:
        if tensor.name.endswith(".rotary_emb.inv_freq"):
            return []
        if self._has_experts and tensor.name.endswith(".block_sparse_moe.input_linear.weight"):
            layer = tensor.name.split(".")[2]
            return [
                tensor.half(index, f"blk.{layer}.ffn_{part}_exps.weight")
                for index, part in enumerate(("gate", "up"))
            ]
        name = gguf_name(self.architecture, self.layers, tensor.name)
        rotary = name.split(".")[-2] in ("attn_q", "attn_k")
        return [replace(tensor, name=name, rotary_head_size=self.head_size if rotary else None)]

    def required(self) -> list[str]:
        parts = (*_ATTENTION, *(_EXPERTS if self._has_experts else _DENSE))
        layers = [f"blk.{layer}.{part}" for layer in range(self.layers) for part in parts]
        return ["token_embd", "output_norm", *(() if self.tied_output else ("output",)), *layers]

    def computed(self) -> dict[str, NDArray[Any]]:
        """Llama 3 slows the low frequencies by `factor`, keeps the high, and blends between."""
        if self.rope_type != "llama3":
            return {}
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = self.rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
        kept = np.interp(turns, [low, high], [0.0, 1.0])
        divisors = 1 / (kept + (1 - kept) / self.rope["factor"])
        return {"rope_freqs.weight": np.asarray(divisors, dtype=np.float32)}
