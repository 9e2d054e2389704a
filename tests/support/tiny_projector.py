"""Image projectors with random weights, for the generated models."""

import io

import numpy as np
from gguf import GGUFWriter
from PIL import Image

from tests.support.tiny_models import WIDTH

_WIDTH, _PATCH, _SIZE = 32, 4, 32


def picture(seed, size=(32, 32)):
    """A PNG of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_tiny_projector(folder, kind="gemma3"):
    """`gemma3` makes 16 tokens of any image, which all see one another. `qwen2vl_merger` makes one
    for each 8 by 8 pixels, with M-RoPE's positions, which of these models only qwen35 has."""
    random, path = np.random.default_rng(0), folder / f"mmproj-{kind}.gguf"

    def noise(*shape):
        return random.standard_normal(shape) / np.sqrt(shape[-1])

    tensors = {"v.patch_embd.weight": noise(_WIDTH, 3, _PATCH, _PATCH)}
    for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down", "ln1", "ln2"):
        norm = name.startswith("ln")
        tensors[f"v.blk.0.{name}.weight"] = np.ones(_WIDTH) if norm else noise(_WIDTH, _WIDTH)
        tensors[f"v.blk.0.{name}.bias"] = np.zeros(_WIDTH)
    if kind == "gemma3":
        tensors["v.position_embd.weight"] = noise((_SIZE // _PATCH) ** 2, _WIDTH)
        tensors["mm.soft_emb_norm.weight"] = np.ones(_WIDTH)
        tensors["mm.input_projection.weight"] = noise(_WIDTH, WIDTH)
    else:
        tensors["v.patch_embd.weight.1"] = noise(_WIDTH, 3, _PATCH, _PATCH)
        tensors |= {"mm.0.weight": noise(WIDTH, 4 * _WIDTH), "mm.0.bias": np.zeros(WIDTH)}
        tensors |= {"mm.2.weight": noise(WIDTH, WIDTH), "mm.2.bias": np.zeros(WIDTH)}
    writer = GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", kind)
    sizes = {
        "projection_dim": WIDTH,
        "image_size": _SIZE,
        "patch_size": _PATCH,
        "embedding_length": _WIDTH,
        "feed_forward_length": _WIDTH,
        "block_count": 1,
        "attention.head_count": 1,
        "projector.scale_factor": 2,
    }
    for key, value in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
