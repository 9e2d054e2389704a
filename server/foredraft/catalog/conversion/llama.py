"""Llama models and their near relatives.

Granite's mixture of experts is Llama's graph with four scales. SmolLM3 is Llama's graph without
the rotary embedding in every fourth layer.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from foredraft.catalog.conversion.weights import ReadDocument, SourceTensor, gguf_name

_ATTENTION = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm")
_DENSE = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True)
class GraniteShape:
    experts: int
    experts_used: int
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GraniteShape":
        return cls(
            experts=config["num_local_experts"],
            experts_used=config["num_experts_per_tok"],
            attention_scale=config.get("attention_multiplier", 1.0),
            embedding_scale=config.get("embedding_multiplier", 1.0),
            residual_scale=config.get("residual_multiplier", 1.0),
            logit_scale=config.get("logits_scaling", 1.0),
        )

    def write(self, writer: GGUFWriter) -> None:
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.experts_used)
        writer.add_attention_scale(self.attention_scale)
        writer.add_embedding_scale(self.embedding_scale)
        writer.add_residual_scale(self.residual_scale)
        writer.add_logit_scale(self.logit_scale)


@dataclass(frozen=True)
class LlamaShape:
    architecture: MODEL_ARCH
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
    granite: GraniteShape | None = None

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
        return cls(
            architecture=MODEL_ARCH.LLAMA,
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

    @classmethod
    def granite_moe(cls, config: dict[str, Any], read: ReadDocument) -> "LlamaShape":
        shape, granite = cls.from_config(config, read), GraniteShape.from_config(config)
        return replace(shape, architecture=MODEL_ARCH.GRANITE_MOE, granite=granite)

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
        if self.granite:
            self.granite.write(writer)

    def converted(self, tensor: SourceTensor) -> list[SourceTensor]:
        if tensor.name.endswith(".rotary_emb.inv_freq"):
            return []
        if self.granite and tensor.name.endswith(".block_sparse_moe.input_linear.weight"):
            layer = tensor.name.split(".")[2]
            return [
                tensor.half(index, f"blk.{layer}.ffn_{part}_exps.weight")
                for index, part in enumerate(("gate", "up"))
            ]
        name = gguf_name(self.architecture, self.layers, tensor.name)
        rotary = name.split(".")[-2] in ("attn_q", "attn_k")
        return [replace(tensor, name=name, rotary_head_size=self.head_size if rotary else None)]

    def required(self) -> list[str]:
        parts = (*_ATTENTION, *(_EXPERTS if self.granite else _DENSE))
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
