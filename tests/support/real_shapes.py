"""Sparse GGUFs with the tensor shapes of the bundled recipes' models, for dry runs only.

The shapes follow the models' published configurations and llama.cpp's loaders. A published quant
mixes types by tensor; here one mix for each model comes close to its recipe's `size`.
"""

import math
import os

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFWriter
from gguf import GGMLQuantizationType as Type

from tests.support.tiny_vocabulary import write_vocabulary


class ShapedFile:
    """Metadata keys come without the architecture's prefix, and matrices as [outputs, inputs]."""

    def __init__(self, architecture, layers, width, tokens, context, dense, experts=()):
        """`experts` has the types of the gate, up and down matrices."""
        self.architecture, self.width, self.tokens = architecture, width, tokens
        self.dense, self.experts = dense, experts
        self.metadata = {
            "block_count": layers,
            "embedding_length": width,
            "context_length": context,
            "attention.layer_norm_rms_epsilon": 1e-6,
        }
        self.tensors = {}

    def add(self, prefix="", kind=None, **shapes):
        for name, shape in shapes.items():
            self.put(f"{prefix}{name}.weight", shape, kind)

    def put(self, name, shape, kind=None):
        if isinstance(shape, int):
            shape, kind = (shape,), Type.F32
        kind = self.dense if kind is None else kind
        self.tensors[name] = shape, Type.Q8_0 if shape[-1] % GGML_QUANT_SIZES[kind][0] else kind

    def add_ends(self, *, tied=False):
        self.add(token_embd=(self.tokens, self.width), output_norm=self.width)
        if not tied:
            self.add("", Type.Q6_K, output=(self.tokens, self.width))

    def set_heads(self, heads, kv_heads, head):
        self.metadata |= {
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": head,
            "attention.value_length": head,
        }

    def add_attention(self, at, heads, kv_heads, head, *, gated=False, normed=True):
        queries, keys = ((1 + gated) * heads * head, self.width), (kv_heads * head, self.width)
        self.add(at, attn_q=queries, attn_k=keys, attn_v=keys)
        self.add(at, attn_output=(self.width, heads * head))
        if normed:
            self.add(at, attn_q_norm=head, attn_k_norm=head)

    def add_feed_forward(self, at, inner, suffix=""):
        up, down = (inner, self.width), (self.width, inner)
        self.add(at, **{f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down})

    def add_experts(self, at, count, used, inner):
        self.metadata |= {
            "expert_count": count,
            "expert_used_count": used,
            "expert_feed_forward_length": inner,
        }
        self.add(at, Type.F32, ffn_gate_inp=(count, self.width))
        gate, up, down = self.experts
        self.add(at, gate, ffn_gate_exps=(count, inner, self.width))
        self.add(at, up, ffn_up_exps=(count, inner, self.width))
        self.add(at, down, ffn_down_exps=(count, self.width, inner))

    def write(self, path, vocabulary=write_vocabulary):
        writer = GGUFWriter(path, self.architecture)
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        for key, value in self.metadata.items():
            adders.get(type(value), writer.add_array)(f"{self.architecture}.{key}", value)
        vocabulary(writer, self.tokens)
        for name, (shape, kind) in self.tensors.items():
            writer.add_tensor_info(name, shape, np.dtype(np.float32), _bytes(shape, kind), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        os.truncate(path, _aligned(path.stat().st_size) + self.size)
        return path

    @property
    def size(self):
        return sum(_aligned(_bytes(*tensor)) for tensor in self.tensors.values())


def _bytes(shape, kind):
    block, block_bytes = GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block * block_bytes


def _aligned(size):
    return GGUFWriter.ggml_pad(size, GGUF_DEFAULT_ALIGNMENT)


def smollm(architecture, layers, width, tokens, context, heads, kv_heads, inner):
    model = ShapedFile(architecture, layers, width, tokens, context, Type.Q4_0)
    model.metadata["feed_forward_length"] = inner
    model.set_heads(heads, kv_heads, width // heads)
    model.add_ends(tied=True)
    for at in _blocks(layers):
        model.add(at, attn_norm=width, ffn_norm=width)
        model.add_attention(at, heads, kv_heads, width // heads, normed=False)
        model.add_feed_forward(at, inner)
    return model


def qwen3_coder():
    experts = (Type.Q4_K, Type.Q4_K, Type.Q5_K)
    model = ShapedFile("qwen3moe", 48, 2048, 151936, 262144, Type.Q4_K, experts)
    model.set_heads(32, 4, 128)
    model.add_ends()
    for at in _blocks(48):
        model.add(at, attn_norm=2048, ffn_norm=2048)
        model.add_attention(at, 32, 4, 128)
        model.add_experts(at, 128, 8, 768)
    return model


def qwen_hybrid(architecture, layers, width, tokens, kv_heads, dense, experts=(), *, mtp=False):
    """Three gated delta nets to each attention layer."""
    model = ShapedFile(architecture, layers + mtp, width, tokens, 262144, dense, experts)
    model.set_heads(16, kv_heads, 256)
    model.metadata |= {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
        "nextn_predict_layers": int(mtp),
    }
    model.add_ends(tied=not experts)
    for layer, at in enumerate(_blocks(layers + mtp)):
        model.add(at, attn_norm=width, post_attention_norm=width)
        if layer % 4 == 3 or layer == layers:
            model.add_attention(at, 16, kv_heads, 256, gated=True)
        else:
            _add_delta_net(model, at)
        if experts:
            model.metadata["expert_shared_feed_forward_length"] = 512
            model.add_experts(at, *((512, 10) if architecture == "qwen3next" else (256, 8)), 512)
            model.add_feed_forward(at, 512, "_shexp")
            model.add(at, ffn_gate_inp_shexp=width)
        else:
            model.metadata["feed_forward_length"] = 9216
            model.add_feed_forward(at, 9216)
    if mtp:
        model.add(f"blk.{layers}.nextn.", eh_proj=(width, 2 * width), enorm=width, hnorm=width)
    return model


def _add_delta_net(model, at):
    width = model.width
    model.add(at, attn_qkv=(8192, width), attn_gate=(4096, width), ssm_out=(width, 4096))
    model.add(at, Type.F32, ssm_conv1d=(8192, 4), ssm_norm=128)
    model.put(f"{at}ssm_dt.bias", 32)
    model.put(f"{at}ssm_a", 32)
    if model.architecture == "qwen3next":
        model.add(at, ssm_ba=(64, width))
    else:
        model.add(at, ssm_alpha=(32, width), ssm_beta=(32, width))


def glm_flash():
    experts = (Type.Q4_K, Type.Q4_K, Type.Q4_K)
    model = ShapedFile("deepseek2", 47, 2048, 154880, 202752, Type.Q6_K, experts)
    model.set_heads(20, 1, 576)
    model.metadata |= {
        "attention.value_length": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "rope.dimension_count": 64,
        "feed_forward_length": 10240,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
    }
    model.add_ends()
    for layer, at in enumerate(_blocks(47)):
        model.add(at, attn_norm=2048, ffn_norm=2048, attn_q_a_norm=768, attn_kv_a_norm=512)
        model.add(at, attn_q_a=(768, 2048), attn_q_b=(5120, 768), attn_kv_a_mqa=(576, 2048))
        model.add(at, attn_k_b=(20, 512, 192), attn_v_b=(20, 256, 512), attn_output=(2048, 5120))
        if layer:
            model.add_experts(at, 64, 4, 1536)
            model.add_feed_forward(at, 1536, "_shexp")
        else:
            model.add_feed_forward(at, 10240)
    return model


def gemma4():
    experts = (Type.Q4_K, Type.Q4_K, Type.Q5_1)
    model = ShapedFile("gemma4", 30, 2816, 262144, 262144, Type.Q8_0, experts)
    sliding = [layer % 6 != 5 for layer in range(30)]
    model.set_heads(16, [8 if slides else 2 for slides in sliding], 512)
    model.metadata |= {
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": sliding,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": 2112,
    }
    model.add_ends(tied=True)
    model.add(rope_freqs=256)
    norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "pre_ffw_norm_2"]
    for slides, at in zip(sliding, _blocks(30), strict=True):
        model.add(at, **dict.fromkeys([*norms, "post_ffw_norm_1", "post_ffw_norm_2"], 2816))
        model.add_attention(at, 16, *((8, 256) if slides else (2, 512)))
        model.add_feed_forward(at, 2112)
        model.add_experts(at, 128, 8, 704)
        model.put(f"{at}ffn_gate_inp.scale", 2816)
    return model


def gemma4_assistant():
    head = ShapedFile("gemma4-assistant", 4, 1024, 262144, 262144, Type.Q8_0)
    sliding = [True, True, True, False]
    head.set_heads(16, [8 if slides else 2 for slides in sliding], 512)
    head.metadata |= {
        "embedding_length_out": 2816,
        "nextn_predict_layers": 4,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": sliding,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "feed_forward_length": 8192,
    }
    head.add_ends(tied=True)
    head.add(rope_freqs=256)
    head.add("nextn.", pre_projection=(1024, 2 * 2816), post_projection=(2816, 1024))
    norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
    for slides, at in zip(sliding, _blocks(4), strict=True):
        size = 256 if slides else 512
        head.add(at, **dict.fromkeys(norms, 1024), attn_q_norm=size, layer_output_scale=1)
        head.add(at, attn_q=(16 * size, 1024), attn_output=(1024, 16 * size))
        head.add_feed_forward(at, 8192)
    return head


def gpt_oss():
    model = ShapedFile("gpt-oss", 24, 2880, 201088, 131072, Type.Q8_0, (Type.MXFP4,) * 3)
    model.set_heads(64, 8, 64)
    model.metadata["attention.sliding_window"] = 128
    model.add_ends()
    biases = {"attn_q": 4096, "attn_k": 512, "attn_v": 512, "attn_output": 2880, "ffn_gate_inp": 32}
    for at in _blocks(24):
        model.add(at, attn_norm=2880, post_attention_norm=2880, attn_sinks=64)
        model.add_attention(at, 64, 8, 64, normed=False)
        model.add_experts(at, 32, 4, 2880)
        for name, size in biases.items():
            model.put(f"{at}{name}.bias", size)
        for part in ("gate", "up", "down"):
            model.put(f"{at}ffn_{part}_exps.bias", (32, 2880), Type.F32)
    return model


def gpt_oss_eagle3():
    """It drafts among 64,000 tokens."""
    head = ShapedFile("eagle3", 1, 2880, 201088, 131072, Type.Q8_0)
    head.set_heads(64, 8, 64)
    head.metadata |= {
        "target_layers": [2, 12, 21],
        "target_hidden_size": 2880,
        "feed_forward_length": 2880,
    }
    head.add_ends(tied=True)
    head.add(fc=(2880, 3 * 2880), output=(64000, 2880))
    head.put("d2t", (64000,), Type.I64)
    head.add("blk.0.", attn_norm=2880, attn_norm_2=2880, ffn_norm=2880, attn_output=(2880, 4096))
    head.add("blk.0.", attn_q=(4096, 5760), attn_k=(512, 5760), attn_v=(512, 5760))
    head.add_feed_forward("blk.0.", 2880)
    return head


def qwen3_coder_dflash():
    """Both Qwen3 coders have one of this shape. It borrows their embeddings and output layer."""
    head = ShapedFile("dflash", 8, 2048, 151936, 262144, Type.Q8_0)
    head.set_heads(32, 4, 128)
    head.metadata |= {
        "target_layers": [2, 13, 24, 35, 46],
        "block_size": 16,
        "feed_forward_length": 6144,
    }
    head.add(fc=(2048, 5 * 2048), output_norm=2048)
    head.add("enc.", output_norm=2048)
    for at in _blocks(8):
        head.add(at, attn_norm=2048, ffn_norm=2048)
        head.add_attention(at, 32, 4, 128)
        head.add_feed_forward(at, 6144)
    return head


def deepseek_flash():
    experts = (Type.IQ2_XS, Type.IQ2_XS, Type.IQ3_XXS)
    model = ShapedFile("deepseek4", 43, 4096, 129280, 1 << 20, Type.Q8_0, experts)
    ratios = [0, 0, *[4, 128] * 20, 4]
    model.metadata |= {
        "attention.compress_ratios": ratios,
        "attention.compress_rope_freq_base": 160000.0,
        "attention.indexer.head_count": 64,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 512,
        "hash_layer_count": 0,
    }
    model.add_ends()
    _add_deepseek_layers(model, 43)
    for ratio, at in zip(ratios, _blocks(43), strict=True):
        if ratio:
            _add_compressor(model, f"{at}attn_compressor_", ratio, 512)
        if ratio == 4:
            _add_compressor(model, f"{at}indexer_compressor_", ratio, 128)
            model.add(f"{at}indexer.", proj=(64, 4096), attn_q_b=(64 * 128, 1024))
    return model


def deepseek_dspark():
    """Three of its target's layers. It borrows the target's embeddings and output layer."""
    head = ShapedFile("dflash", 3, 4096, 129280, 1 << 20, Type.Q8_0, (Type.MXFP4,) * 3)
    head.metadata |= {"target_layers": [41, 42, 43], "block_size": 5}
    _add_deepseek_layers(head, 3)
    head.add(fc=(4096, 3 * 4096), output_norm=4096, conf_proj=(1, 4096 + 256))
    head.add(markov_w1=(129280, 256), markov_w2=(129280, 256))
    head.add("enc.", output_norm=4096)
    return head


def _add_deepseek_layers(model, layers):
    model.set_heads(64, 1, 512)
    model.metadata |= {
        "attention.q_lora_rank": 1024,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": 1024,
        "attention.sliding_window": 128,
        "rope.dimension_count": 64,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "expert_gating_func": 4,
        "swiglu_clamp_exp": 10.0,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
    }
    model.add("output_hc_", Type.F32, fn=(4, 4 * 4096), base=4, scale=1)
    for at in _blocks(layers):
        model.add(at, attn_norm=4096, ffn_norm=4096, attn_sinks=64)
        model.add(at, attn_q_a=(1024, 4096), attn_q_a_norm=1024, attn_q_b=(64 * 512, 1024))
        model.add(at, attn_kv=(512, 4096), attn_kv_a_norm=512)
        model.add(at, attn_output_a=(8192, 4096), attn_output_b=(4096, 8192))
        for part in ("attn", "ffn"):
            model.add(f"{at}hc_{part}_", Type.F32, fn=(24, 4 * 4096), base=24, scale=3)
        model.add_experts(at, 256, 6, 2048)
        model.add_feed_forward(at, 2048, "_shexp")
        model.put(f"{at}exp_probs_b.bias", 256)


def _add_compressor(model, prefix, ratio, cell_width):
    width = cell_width * (2 if ratio == 4 else 1)
    model.add(prefix, kv=(width, 4096), gate=(width, 4096), norm=cell_width)
    model.add(prefix, Type.F32, ape=(ratio, width))


def _blocks(layers):
    return [f"blk.{layer}." for layer in range(layers)]


def _qwen35_moe(mtp):
    experts = (Type.Q4_K, Type.Q4_K, Type.Q6_K)
    return qwen_hybrid("qwen35moe", 40, 2048, 248320, 2, Type.Q8_0, experts, mtp=mtp)


def _mtp_layer_alone(model):
    trunk = tuple(_blocks(model.metadata["block_count"] - 1))
    model.tensors = {n: tensor for n, tensor in model.tensors.items() if not n.startswith(trunk)}
    return model


_STARTER = smollm("llama", 24, 2048, 49152, 8192, 32, 32, 8192)
_SMALLEST = smollm("llama", 30, 576, 49152, 8192, 9, 3, 1536)
# By recipe: its model, and its draft if it has one.
SHAPES = {
    "qwen3-coder-30b-a3b": (qwen3_coder(), qwen3_coder_dflash()),
    "qwen3-coder-next": (
        qwen_hybrid("qwen3next", 48, 2048, 151936, 2, Type.Q8_0, (Type.MXFP4,) * 2 + (Type.Q5_K,)),
        qwen3_coder_dflash(),
    ),
    "qwen3.5-35b-a3b": (_qwen35_moe(mtp=False), _mtp_layer_alone(_qwen35_moe(mtp=True))),
    "qwen3.6-35b-a3b": (_qwen35_moe(mtp=True),),
    "glm-4.7-flash": (glm_flash(),),
    "gemma-4-26b-a4b": (gemma4(), gemma4_assistant()),
    "gpt-oss-20b": (gpt_oss(), gpt_oss_eagle3()),
    "deepseek-v4-flash-dspark": (deepseek_flash(), deepseek_dspark()),
    "qwen3.5-4b-mtp": (qwen_hybrid("qwen35", 32, 2560, 248320, 4, Type.Q6_K, mtp=True),),
    "smollm2-1.7b": (_STARTER, _SMALLEST),
    "smollm2-1.7b-coding": (_STARTER, _SMALLEST),
    "smollm2-1.7b-draft": (_STARTER, _SMALLEST),
    "smollm2-135m": (_SMALLEST,),
    "smollm3-3b": (smollm("smollm3", 36, 2048, 128256, 65536, 16, 4, 11008),),
}


def write_shapes(recipe_name, folder):
    """The paths of the model and of its draft, or None."""
    files = zip(SHAPES[recipe_name], (recipe_name, f"{recipe_name}-draft"), strict=False)
    main, *draft = (shape.write(folder / f"{name}.gguf") for shape, name in files)
    return main, next(iter(draft), None)
