"""Writes a tiny embedding or reranking model with random weights."""

import numpy as np
from gguf import GGUFWriter

from tests.support.tiny_models import WIDTH
from tests.support.tiny_vocabulary import SIZE, write_vocabulary

_CONTEXT = 256


def write_tiny_bert(path, *, reranks=False):
    writer, random = GGUFWriter(path, "bert"), np.random.default_rng(1)
    sizes = {"block_count": 1, "context_length": _CONTEXT, "attention.head_count": 2}
    sizes |= {"embedding_length": WIDTH, "feed_forward_length": WIDTH}
    for key, value in (sizes | {"pooling_type": 4 if reranks else 1}).items():
        writer.add_uint32(f"bert.{key}", value)
    writer.add_causal_attention(False)
    writer.add_layer_norm_eps(1e-6)
    writer.add_token_type_count(2)
    write_vocabulary(writer)
    rows = {"token_embd": SIZE, "position_embd": _CONTEXT}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
        rows[f"blk.0.{name}"] = WIDTH
    rows |= {"cls": WIDTH, "cls.output": 1} if reranks else {}
    for name, count in rows.items():
        matrix = random.standard_normal((count, WIDTH)) / np.sqrt(WIDTH)
        writer.add_tensor(f"{name}.weight", matrix.astype(np.float32))
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
