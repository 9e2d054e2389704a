"""Writes tiny GGUFs of several architectures, with random weights.

Each model recites `WORDS` in a circle, and leaves the circle where its layers say so. The first
half of the residual stream holds a constant and the current word, one-hot, and no layer writes to
it. The other half gets what the layers make of the whole context, and is read as noise on the
logits. So drafts are both accepted and rejected, any model can draft for any other, and a stale
cell or state changes the text.
"""

import random
from dataclasses import dataclass, field

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, quantize

from tests.support.tiny_vocabulary import SIZE, WORD_IDS, write_vocabulary

# The noise at which each architecture stays on the circle for about four greedy words in five.
_NOISE = {
    "llama": 2.8,
    "qwen35": 2.9,
    "qwen3next": 2.8,
    "mamba": 5.8,
    "gemma3": 2.0,
    "qwen3moe": 3.5,
    "pangu-embedded": 2.9,
}
ARCHITECTURES = tuple(_NOISE)
# Only targets for their own kinds of head.
_NOISE |= {"gemma4": 2.0, "mimo2": 2.8, "hy_v3": 2.8}
WIDTH, HEADS, HEAD_WIDTH, LAYERS, WINDOW = 64, 2, 64, 4, 24
# The residual stream's parts.
CONSTANT, WORD, CONTEXT = 0, slice(1, 1 + len(WORD_IDS)), slice(WIDTH // 2, WIDTH)
_EXPERTS, _STATE = 4, 32


@dataclass
class TinyFile:
    """Metadata keys come without the architecture's prefix, and matrices as [outputs, inputs]."""

    architecture: str
    seed: int = 0
    vocabulary_size: int = SIZE
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def __post_init__(self):
        self._random = np.random.default_rng([self.seed, *self.architecture.encode()])

    def noise(self, *shape, scale=1.0):
        return self._random.standard_normal(shape) * scale / np.sqrt(shape[-1])

    def reading(self, *shape, scale=1.0):
        """Blind to the constant, which would favour the same few words everywhere."""
        matrix = self.noise(*shape, scale=scale)
        matrix[..., CONSTANT] = 0
        return matrix

    def writing(self, *shape):
        """A layer's last matrix, which adds to the context's half of the stream alone."""
        matrix = self.noise(*shape, scale=0.6)
        matrix[..., : CONTEXT.start, :] = 0
        return matrix

    def add(self, prefix="", **tensors):
        for name, tensor in tensors.items():
            self.tensors[f"{prefix}{name}.weight"] = tensor

    def write(self, path, quantized=True):
        writer = GGUFWriter(path, self.architecture)
        for key, value in self.metadata.items():
            add = {
                bool: writer.add_bool,
                int: writer.add_uint32,
                float: writer.add_float32,
                str: writer.add_string,
                list: writer.add_array,
            }[type(value)]
            add(key if key.startswith("lilicorr.") else f"{self.architecture}.{key}", value)
        write_vocabulary(writer, self.vocabulary_size)
        for name, tensor in self.tensors.items():
            if name == "d2t":
                writer.add_tensor(name, tensor)
            elif (
                quantized
                and tensor.ndim > 1
                and min(tensor.shape[-2:]) >= 32
                and "_ape" not in name
            ):
                kind = GGMLQuantizationType.Q8_0
                writer.add_tensor(name, quantize(tensor.astype(np.float32), kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, tensor.astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def write_tiny_model(folder, architecture, seed=0):
    """Returns the file's path."""
    return tiny_model(architecture, seed).write(folder / f"tiny-{architecture}-{seed}.gguf")


def tiny_prompt(length, seed=0):
    """Token ids of text such as the models write."""
    pick, words = random.Random(seed), [0]
    while len(words) < length:
        words.append(words[-1] + (1 if pick.random() < 0.8 else pick.randrange(len(WORD_IDS))))
    return tuple(WORD_IDS[(word + seed) % len(WORD_IDS)] for word in words)


def tiny_model(architecture, seed=0, wandering=1.0):
    """`wandering` scales the context's say in the logits."""
    model = TinyFile(architecture, seed, metadata=transformer_metadata(LAYERS))
    embedding = model.noise(SIZE, WIDTH, scale=2)
    embedding[:, : CONTEXT.start] = 0
    embedding[:, CONSTANT] = 4
    embedding[:, WORD] = 4 * np.eye(len(WORD_IDS))[(np.arange(SIZE) - WORD_IDS[0]) % len(WORD_IDS)]
    output = word_output(1)
    output[:, CONTEXT] = model.noise(SIZE, WIDTH // 2, scale=_NOISE[architecture] * wandering)
    # Gemma scales its embeddings up by this much.
    embedding /= np.sqrt(WIDTH) if architecture.startswith("gemma") else 1
    model.add(token_embd=embedding, output_norm=np.ones(WIDTH), output=output)
    for layer in range(LAYERS):
        _LAYERS[architecture](model, layer)
    return model


def transformer_metadata(layers):
    return {
        "block_count": layers,
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD_WIDTH,
        "attention.value_length": HEAD_WIDTH,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": HEAD_WIDTH,
        "rope.freq_base": 10000.0,
    }


def gemma4_metadata(layers):
    return {
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": [True, False] * (layers // 2),
        "attention.key_length_swa": HEAD_WIDTH,
        "attention.value_length_swa": HEAD_WIDTH,
        "embedding_length_per_layer_input": 0,
    }


def word_output(steps):
    """An output layer that favours the word `steps` after the one in the stream."""
    output = np.zeros((SIZE, WIDTH))
    output[:, CONSTANT] = -4
    output[WORD_IDS, CONSTANT] = 0
    output[WORD_IDS, WORD] = 1.6 * np.roll(np.eye(len(WORD_IDS)), steps, axis=0)
    return output


def add_attention(model, layer, *, normed=False, gated=False, inputs=WIDTH):
    block = f"blk.{layer}."
    model.add(
        block,
        attn_norm=np.ones(WIDTH),
        attn_q=model.noise(HEADS * HEAD_WIDTH * (1 + gated), inputs, scale=2),
        attn_k=model.noise(HEAD_WIDTH, inputs, scale=2),
        attn_v=model.reading(HEAD_WIDTH, inputs),
        attn_output=model.writing(WIDTH, HEADS * HEAD_WIDTH) * (1 + gated),
    )
    if normed:
        model.add(block, attn_q_norm=np.full(HEAD_WIDTH, 2), attn_k_norm=np.full(HEAD_WIDTH, 2))


def add_feed_forward(model, layer, norm="ffn_norm", suffix="", experts=()):
    model.add(
        f"blk.{layer}.",
        **{
            norm: np.ones(WIDTH),
            f"ffn_gate{suffix}": model.noise(*experts, WIDTH, WIDTH),
            f"ffn_up{suffix}": model.reading(*experts, WIDTH, WIDTH),
            f"ffn_down{suffix}": model.writing(*experts, WIDTH, WIDTH) / 2,
        },
    )


def add_experts(model, layer, norm):
    model.metadata |= {
        "expert_count": _EXPERTS,
        "expert_used_count": 2,
        "expert_feed_forward_length": WIDTH,
    }
    add_feed_forward(model, layer, norm, "_exps", (_EXPERTS,))
    model.add(f"blk.{layer}.", ffn_gate_inp=model.noise(_EXPERTS, WIDTH))


def _add_delta_net(model, layer):
    """Every other layer of a Qwen hybrid; those between attend."""
    model.metadata |= {
        "full_attention_interval": 2,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 2 * _STATE,
        "ssm.state_size": _STATE,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 1,
    }
    if layer % 2:
        add_attention(model, layer, normed=True, gated=True)
        return
    block = f"blk.{layer}."
    model.add(
        block,
        attn_norm=np.ones(WIDTH),
        attn_qkv=model.reading(4 * _STATE, WIDTH),
        attn_gate=model.noise(2 * _STATE, WIDTH),
        ssm_conv1d=model.noise(4 * _STATE, 4),
        ssm_norm=np.ones(_STATE),
        ssm_out=model.writing(WIDTH, 2 * _STATE),
    )
    gates = ("ssm_beta", "ssm_alpha") if model.architecture == "qwen35" else ("ssm_ba",)
    model.add(block, **{name: model.noise(4 // len(gates), WIDTH) for name in gates})
    model.tensors |= {f"{block}ssm_dt.bias": np.zeros(2), f"{block}ssm_a": np.full(2, -0.02)}


def _llama(model, layer):
    add_attention(model, layer)
    add_feed_forward(model, layer)


def _pangu(model, layer):
    _llama(model, layer)
    model.tensors[f"blk.{layer}.attn_output.bias"] = model.writing(WIDTH, 1)[:, 0] / 8


def _qwen3moe(model, layer):
    add_attention(model, layer, normed=True)
    add_experts(model, layer, "ffn_norm")


def _mimo2(model, layer):
    _llama(model, layer)
    block = f"blk.{layer}."
    parts = [model.tensors.pop(f"{block}attn_{part}.weight") for part in "qkv"]
    model.add(block, attn_qkv=np.vstack(parts))
    model.metadata |= {
        "expert_feed_forward_length": WIDTH,
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": [True, False] * (LAYERS // 2),
    }


def _hy_v3(model, layer):
    model.metadata["expert_feed_forward_length"] = WIDTH
    add_attention(model, layer, normed=True)
    add_feed_forward(model, layer)


def _gemma3(model, layer):
    model.metadata |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
    add_attention(model, layer, normed=True)
    add_feed_forward(model, layer)
    small = np.full(WIDTH, 0.2)
    model.add(f"blk.{layer}.", post_attention_norm=1.5 * small, post_ffw_norm=small)


def _gemma4(model, layer):
    _gemma3(model, layer)
    model.metadata |= gemma4_metadata(LAYERS)
    # Its attention scores are not scaled down.
    model.add(f"blk.{layer}.", attn_q_norm=np.full(HEAD_WIDTH, 0.25))
    model.add(rope_freqs=np.ones(HEAD_WIDTH // 2))


def _qwen35(model, layer):
    model.metadata["rope.dimension_sections"] = [11, 11, 10, 0]
    _add_delta_net(model, layer)
    add_feed_forward(model, layer, "post_attention_norm")


def _qwen3next(model, layer):
    _add_delta_net(model, layer)
    add_experts(model, layer, "post_attention_norm")
    add_feed_forward(model, layer, "post_attention_norm", "_shexp")
    model.add(f"blk.{layer}.", ffn_gate_inp_shexp=model.noise(WIDTH))


def _mamba(model, layer):
    block, inner, state, rank = f"blk.{layer}.", 2 * WIDTH, 16, 32
    model.metadata |= {
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "attention.head_count_kv": 0,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": rank,
    }
    model.add(
        block,
        attn_norm=np.ones(WIDTH),
        ssm_in=model.reading(2 * inner, WIDTH),
        ssm_conv1d=model.noise(inner, 4),
        ssm_x=model.noise(rank + 2 * state, inner),
        ssm_dt=model.noise(inner, rank),
        ssm_out=model.writing(WIDTH, inner) / 2,
    )
    model.tensors |= {
        f"{block}ssm_conv1d.bias": np.zeros(inner),
        f"{block}ssm_dt.bias": np.full(inner, -2.0),
        f"{block}ssm_a": -np.exp(model.noise(inner, state, scale=4) - 1.5),
        f"{block}ssm_d": np.ones(inner),
    }


_LAYERS = {
    "llama": _llama,
    "qwen35": _qwen35,
    "qwen3next": _qwen3next,
    "mamba": _mamba,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mimo2": _mimo2,
    "hy_v3": _hy_v3,
    "qwen3moe": _qwen3moe,
    "pangu-embedded": _pangu,
}
