"""Writes a tiny BERT and a tiny image projector with random weights, and pictures of noise."""

import struct

import numpy as np
from gguf import GGUFWriter

from tests.support.tiny_models import WIDTH
from tests.support.tiny_vocabulary import SIZE, write_vocabulary

_CONTEXT, _PICTURE, _PATCH, _MERGED = 256, 32, 8, 2


def _finish(writer, shapes, seed):
    """A vector is a norm's weight or a bias. Matrices are [outputs, inputs]."""
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        tensor = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        if len(shape) == 1:
            tensor = np.full(shape, name.endswith(".weight"))
        writer.add_tensor(name, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _layer(prefix, matrices, norms):
    shapes = {f"{prefix}{name}.weight": (WIDTH, WIDTH) for name in matrices}
    shapes |= {f"{prefix}{name}.bias": (WIDTH,) for name in (*matrices, *norms)}
    return shapes | {f"{prefix}{name}.weight": (WIDTH,) for name in norms}


def write_tiny_bert(path, *, reranks=False):
    writer = GGUFWriter(path, "bert")
    sizes = {"block_count": 1, "context_length": _CONTEXT, "attention.head_count": 2}
    sizes |= {"embedding_length": WIDTH, "feed_forward_length": WIDTH}
    for key, value in (sizes | {"pooling_type": 4 if reranks else 1}).items():
        writer.add_uint32(f"bert.{key}", value)
    writer.add_causal_attention(False)
    writer.add_layer_norm_eps(1e-6)
    writer.add_token_type_count(2)
    write_vocabulary(writer)
    shapes = {"token_embd.weight": (SIZE, WIDTH), "position_embd.weight": (_CONTEXT, WIDTH)}
    shapes |= _layer("", ["cls"] if reranks else [], ["token_embd_norm"])
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    shapes |= _layer("blk.0.", matrices, ("attn_output_norm", "layer_output_norm"))
    if reranks:
        shapes |= {"cls.output.weight": (1, WIDTH), "cls.output.bias": (1,)}
    _finish(writer, shapes, seed=1)
    return path


def write_tiny_projector(path):
    """It has SmolVLM's shape, fits every tiny model, and makes four tokens of a tile."""
    writer = GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "idefics3")
    sizes = {"image_size": _PICTURE, "preproc_image_size": _PICTURE, "patch_size": _PATCH}
    sizes |= {"block_count": 1, "attention.head_count": 2, "projector.scale_factor": _MERGED}
    sizes |= dict.fromkeys(("projection_dim", "embedding_length", "feed_forward_length"), WIDTH)
    for key, value in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    shapes = {
        "mm.model.fc.weight": (WIDTH, WIDTH * _MERGED**2),
        "v.patch_embd.weight": (WIDTH, 3, _PATCH, _PATCH),
        "v.patch_embd.bias": (WIDTH,),
        "v.position_embd.weight": ((_PICTURE // _PATCH) ** 2, WIDTH),
    }
    matrices = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
    shapes |= _layer("v.blk.0.", matrices, ("ln1", "ln2")) | _layer("v.", (), ["post_ln"])
    _finish(writer, shapes, seed=2)
    return path


def noise_picture(seed, side=_PICTURE):
    """A BMP file. `side` is a multiple of 4."""
    pixels = np.random.default_rng(seed).bytes(3 * side * side)
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, side, side, 1, 24)
    return header + pixels
