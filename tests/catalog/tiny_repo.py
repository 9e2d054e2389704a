"""A random-weight Llama repository, and Transformers' forward pass over it in numpy."""

import json
import struct

import numpy as np
from gguf.vocab import bytes_to_unicode

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, VOCABULARY = 64, 4, 2, 16, 96, 272
ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "max_position_embeddings": 256,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
    "num_key_value_heads": KV_HEADS,
    "rms_norm_eps": 1e-5,
    "rope_scaling": ROPE,
    "rope_theta": 100.0,
    "vocab_size": VOCABULARY,
}
LAYER = "model.layers.0"
SHAPES = {
    "model.embed_tokens": (VOCABULARY, WIDTH),
    f"{LAYER}.input_layernorm": (WIDTH,),
    f"{LAYER}.self_attn.q_proj": (WIDTH, WIDTH),
    f"{LAYER}.self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
    f"{LAYER}.self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
    f"{LAYER}.self_attn.o_proj": (WIDTH, WIDTH),
    f"{LAYER}.post_attention_layernorm": (WIDTH,),
    f"{LAYER}.mlp.gate_proj": (HIDDEN, WIDTH),
    f"{LAYER}.mlp.up_proj": (HIDDEN, WIDTH),
    f"{LAYER}.mlp.down_proj": (WIDTH, HIDDEN),
    "model.norm": (WIDTH,),
    "lm_head": (VOCABULARY, WIDTH),
}


def random_weights():
    """Values that bfloat16 holds exactly."""
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in SHAPES.items():
        values = random.normal(1.0 if len(shape) == 1 else 0.0, 0.2, shape).astype("<f4")
        weights[name] = (values.view("<u4") & 0xFFFF0000).view("<f4")
    return weights


def safetensors_of(weights):
    index, data = {}, b""
    for name, values in weights.items():
        raw = (values.view("<u4") >> 16).astype("<u2").tobytes()
        span = [len(data), len(data) + len(raw)]
        index[f"{name}.weight"] = {"dtype": "BF16", "shape": values.shape, "data_offsets": span}
        data += raw
    header = json.dumps(index).encode()
    return struct.pack("<Q", len(header)) + header + data


def byte_level_tokenizer():
    letters = bytes_to_unicode()
    tokens = [*(letters[byte] for byte in range(256)), "he", "Ġt", "Ġthe"]
    return {
        "added_tokens": [{"id": 259, "content": "<|end|>", "special": True}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [["h", "e"], ["Ġ", "t"], ["Ġt", "he"]],
        },
    }


def sentencepiece_tokenizer():
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "ab", "bc", "▁a"]
    return {
        "added_tokens": [{"id": i, "content": t, "special": True} for i, t in enumerate(special)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": "<unk>",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": ["b c", "a b", "▁ a"],
        },
    }


def repository(config=CONFIG, tokenizer=None):
    weights = list(random_weights().items())
    shards = {"model-1.safetensors": dict(weights[:5]), "model-2.safetensors": dict(weights[5:])}
    weight_map = {f"{name}.weight": file for file, shard in shards.items() for name in shard}
    documents = {
        "config.json": config,
        "tokenizer.json": tokenizer or byte_level_tokenizer(),
        "tokenizer_config.json": {"eos_token": "<|end|>", "chat_template": "{{ messages }}"},
        "model.safetensors.index.json": {"weight_map": weight_map},
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return files | {file: safetensors_of(shard) for file, shard in shards.items()}


def reference_logits(tokens):
    weights = {name.removeprefix(f"{LAYER}."): value for name, value in random_weights().items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def heads(x, name, count):
        split = (x @ weights[f"self_attn.{name}"].T).reshape(len(tokens), count, HEAD)
        return np.repeat(split, HEADS // count, axis=1)

    def rotate(x):
        angles = np.outer(np.arange(len(tokens)), _frequencies())[:, None, :]
        first, second = np.split(x, 2, axis=-1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    x = weights["model.embed_tokens"][tokens]
    h = norm(x, "input_layernorm")
    q, k = rotate(heads(h, "q_proj", HEADS)), rotate(heads(h, "k_proj", KV_HEADS))
    scores = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(HEAD)))
    scores /= scores.sum(-1, keepdims=True)
    mixed = np.einsum("hij,jhd->ihd", scores, heads(h, "v_proj", KV_HEADS))
    x = x + mixed.reshape(len(tokens), WIDTH) @ weights["self_attn.o_proj"].T
    h = norm(x, "post_attention_layernorm")
    gate, up = h @ weights["mlp.gate_proj"].T, h @ weights["mlp.up_proj"].T
    x = x + (gate / (1 + np.exp(-gate)) * up) @ weights["mlp.down_proj"].T
    return norm(x, "model.norm") @ weights["lm_head"].T


def _frequencies():
    plain = CONFIG["rope_theta"] ** -(np.arange(0, HEAD, 2) / HEAD)
    turns = ROPE["original_max_position_embeddings"] / (2 * np.pi / plain)
    low, high = ROPE["low_freq_factor"], ROPE["high_freq_factor"]
    smooth = np.clip((turns - low) / (high - low), 0, 1)
    return (1 - smooth) * plain / ROPE["factor"] + smooth * plain
