"""BERT embedding models and rerankers."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from gguf import MODEL_ARCH, GGUFWriter, PoolingType
from numpy.typing import NDArray

from foredraft.catalog.conversion.weights import Metadata, ReadDocument, SourceTensor, gguf_name

_POOLINGS = {
    "pooling_mode_mean_tokens": PoolingType.MEAN,
    "pooling_mode_cls_token": PoolingType.CLS,
    "pooling_mode_lasttoken": PoolingType.LAST,
}
_PER_LAYER = (
    "attn_q", "attn_k", "attn_v", "attn_output", "attn_output_norm",
    "ffn_up", "ffn_down", "layer_output_norm",
)  # fmt: skip
# A reranker's score is classifier(tanh(pooler(first token))), so the pooler must be kept.
_SCORING_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_UNUSED = ("embeddings.position_ids", "cls.predictions.", "cls.seq_relationship.")


@dataclass(frozen=True)
class BertShape:
    architecture: ClassVar[MODEL_ARCH] = MODEL_ARCH.BERT

    vocabulary: int
    layers: int
    pooling: PoolingType
    metadata: Metadata

    @classmethod
    def from_config(cls, config: dict[str, Any], read_document: ReadDocument) -> "BertShape":
        if config.get("hidden_act", "gelu") not in ("gelu", "gelu_new"):
            raise ValueError(f"it uses the activation {config['hidden_act']}")
        if config.get("position_embedding_type", "absolute") != "absolute":
            raise ValueError(f"its positions are {config['position_embedding_type']}")
        scores = "classification" in config["architectures"][0].lower()
        if scores and len(config.get("id2label") or "01") != 1:
            raise ValueError("it gives a score for each of several labels, and a reranker one")
        pooling = PoolingType.RANK if scores else _pooling(read_document)
        metadata: Metadata = {
            GGUFWriter.add_context_length: config["max_position_embeddings"],
            GGUFWriter.add_block_count: config["num_hidden_layers"],
            GGUFWriter.add_embedding_length: config["hidden_size"],
            GGUFWriter.add_feed_forward_length: config["intermediate_size"],
            GGUFWriter.add_head_count: config["num_attention_heads"],
            GGUFWriter.add_layer_norm_eps: config.get("layer_norm_eps", 1e-12),
            GGUFWriter.add_causal_attention: False,
            GGUFWriter.add_pooling_type: pooling,
            GGUFWriter.add_token_type_count: config.get("type_vocab_size", 2),
        }
        return cls(config["vocab_size"], config["num_hidden_layers"], pooling, metadata)

    def converted(self, tensor: SourceTensor) -> list[SourceTensor]:
        source = tensor.name.removeprefix("bert.")
        source = source.replace(".gamma", ".weight").replace(".beta", ".bias")
        module, _, suffix = source.rpartition(".")
        if module in _SCORING_HEAD:
            head = replace(tensor, name=f"{_SCORING_HEAD[module]}.{suffix}")
            return [head] if self.pooling == PoolingType.RANK else []
        if source.startswith(_UNUSED):
            return []
        return [replace(tensor, name=gguf_name(self.architecture, self.layers, source))]

    def required(self) -> list[str]:
        head = _SCORING_HEAD.values() if self.pooling == PoolingType.RANK else ()
        layers = [f"blk.{layer}.{part}" for layer in range(self.layers) for part in _PER_LAYER]
        return ["token_embd", "token_embd_norm", "position_embd", *head, *layers]

    def computed(self) -> dict[str, NDArray[Any]]:
        return {}


def _pooling(read_document: ReadDocument) -> PoolingType:
    """From the modules that Sentence Transformers runs after the model. Its default is the mean."""
    pooling = PoolingType.MEAN
    for module in read_document("modules.json") or ():
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = read_document(f"{module['path']}/config.json") or {}
            modes = [key for key, on in config.items() if key.startswith("pooling_mode") and on]
            if len(modes) != 1 or modes[0] not in _POOLINGS:
                raise ValueError(f"its pooling ({', '.join(modes) or 'none'}) is not supported")
            pooling = _POOLINGS[modes[0]]
        elif kind not in ("Transformer", "Normalize"):
            raise ValueError(f"its {kind} module is not supported")
    return pooling
