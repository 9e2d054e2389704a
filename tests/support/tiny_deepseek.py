"""DeepSeek-V4's layers, for a generated target and for its DSpark head."""

import numpy as np

from tests.support.tiny_heads import BLOCK, block_head
from tests.support.tiny_models import (
    CONSTANT,
    CONTEXT,
    HEAD_WIDTH,
    HEADS,
    LAYERS,
    WIDTH,
    WINDOW,
    add_experts,
    add_feed_forward,
    tiny_model,
)

_STREAMS, _ROTATED, _SQRT_SOFTPLUS = 4, 32, 4
# llama.cpp divides by zero when this equals the width of an attention head.
_INDEXER_WIDTH = 128
# By layer, and then for an MTP layer: how many tokens a compressed cell stands for.
_RATIOS = [0, 4, 128, 0, 0]


def deepseek_model(wandering=1.0):
    model = tiny_model("llama", wandering=wandering)
    model.architecture = "deepseek4"
    model.tensors = {name: t for name, t in model.tensors.items() if not name.startswith("blk.")}
    model.metadata |= {
        "attention.compress_ratios": _RATIOS,
        "attention.compress_rope_freq_base": 10000.0,
        "attention.indexer.head_count": HEADS,
        "attention.indexer.key_length": _INDEXER_WIDTH,
        "attention.indexer.top_k": 16,
        "hash_layer_count": 0,
    }
    _add_stack(model, LAYERS)
    for layer, ratio in enumerate(_RATIOS):
        if ratio:
            _add_compressor(model, f"blk.{layer}.attn_compressor_", ratio, HEAD_WIDTH)
    _add_compressor(model, "blk.1.indexer_compressor_", 4, _INDEXER_WIDTH)
    model.add(
        "blk.1.indexer.",
        proj=model.noise(HEADS, WIDTH),
        attn_q_b=model.noise(HEADS * _INDEXER_WIDTH, WIDTH),
    )
    return model


def deepseek_dspark_head():
    """`block_head`'s design. Here a key is its own value, and RoPE turns its last dimensions."""
    head = block_head(dspark=True)
    head.tensors = {name: t for name, t in head.tensors.items() if not name.startswith("blk.")}
    head.metadata["target_layers"] = [LAYERS - 2, LAYERS - 1, LAYERS]
    _add_stack(head, 1)
    angles = BLOCK * 10000.0 ** (-np.arange(_ROTATED // 2) / (_ROTATED // 2))
    query, key = np.zeros((HEADS * HEAD_WIDTH, WIDTH)), np.eye(WIDTH)
    query[_ROTATED:HEAD_WIDTH, CONSTANT] = np.ravel([np.cos(angles), -np.sin(angles)], "F")
    key[_ROTATED:] = 0
    key[_ROTATED::2, CONSTANT] = 1
    mixing = head.writing(WIDTH, HEADS * HEAD_WIDTH) / 16
    mixing[:, :HEAD_WIDTH] = 0
    mixing[: CONTEXT.start, : CONTEXT.start] = np.eye(CONTEXT.start)
    head.add("blk.0.", attn_q_a=np.eye(WIDTH), attn_q_b=query, attn_kv=key)
    head.add("blk.0.", attn_kv_a_norm=np.full(HEAD_WIDTH, 40.0))
    head.add("blk.0.", attn_output_a=mixing, attn_output_b=np.eye(WIDTH))
    # This confidence head reads the stream before its last norm, where it is far larger.
    head.tensors["conf_proj.weight"] /= 1000
    return head


def _add_stack(model, layers):
    model.metadata |= {
        "attention.q_lora_rank": WIDTH,
        "attention.output_group_count": 1,
        "attention.output_lora_rank": WIDTH,
        "attention.sliding_window": WINDOW,
        "rope.dimension_count": _ROTATED,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "expert_gating_func": _SQRT_SOFTPLUS,
        "swiglu_clamp_exp": 10.0,
        "hyper_connection.count": _STREAMS,
        "hyper_connection.sinkhorn_iterations": 4,
        "hyper_connection.epsilon": 1e-6,
    }
    _add_mixer(model, "output_hc_", _STREAMS, 1)
    for layer in range(layers):
        block = f"blk.{layer}."
        model.add(
            block,
            attn_norm=np.ones(WIDTH),
            attn_sinks=np.zeros(HEADS),
            attn_q_a=model.noise(WIDTH, WIDTH),
            attn_q_a_norm=np.ones(WIDTH),
            attn_q_b=model.noise(HEADS * HEAD_WIDTH, WIDTH),
            attn_kv=model.reading(HEAD_WIDTH, WIDTH),
            attn_kv_a_norm=np.full(HEAD_WIDTH, 1.5),
            attn_output_a=model.noise(WIDTH, HEADS * HEAD_WIDTH),
            attn_output_b=model.writing(WIDTH, WIDTH),
        )
        for part in ("attn", "ffn"):
            _add_mixer(model, f"{block}hc_{part}_", (2 + _STREAMS) * _STREAMS, 3)
        add_experts(model, layer, "ffn_norm")
        add_feed_forward(model, layer, suffix="_shexp")
        model.tensors[f"{block}exp_probs_b.bias"] = np.zeros(model.metadata["expert_count"])


def _add_mixer(model, prefix, outputs, scales):
    mix = model.noise(outputs, _STREAMS * WIDTH)
    model.add(prefix, fn=mix, base=np.zeros(outputs), scale=np.full(scales, 0.1))


def _add_compressor(model, prefix, ratio, cell_width):
    width = cell_width * (2 if ratio == 4 else 1)
    model.add(
        prefix,
        kv=model.reading(width, WIDTH),
        gate=model.noise(width, WIDTH),
        ape=model.noise(ratio, width),
        norm=np.ones(cell_width),
    )
