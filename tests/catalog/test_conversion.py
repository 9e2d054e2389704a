import numpy as np
import pytest
from llama_cpp import Llama

from foredraft.catalog.conversion.pipeline import shape_of
from foredraft.catalog.conversion.tokenizer import tokenizer_of
from foredraft.catalog.conversion.weights import read_tensors
from foredraft.contracts.errors import DownloadError
from foredraft.contracts.gguf_header import read_header
from foredraft.llama.vocabulary import LlamaVocabulary
from tests.catalog import tiny_repo
from tests.catalog.tiny_repo import CONFIG, VOCABULARY

SMOLLM3 = {"architectures": ["SmolLM3ForCausalLM"], "num_hidden_layers": 4, "rope_scaling": None}


def test_sharded_bf16_weights_give_the_source_models_tokens_and_logits(hub, catalog):
    hub.repos["org/m"] = tiny_repo.repository()
    seen = []
    path = catalog.fetch_checkpoint("org/m:F32", seen.append)

    vocabulary = LlamaVocabulary.open(path)
    assert vocabulary.encode("a the<|end|>", special=True) == [97, 258, 259]
    assert (vocabulary.size, vocabulary.eos, vocabulary.adds_bos) == (VOCABULARY, 259, False)
    assert vocabulary.chat_template == "{{ messages }}"
    assert {progress.stage for progress in seen} == {"download", "convert", "quantize"}

    tokens = list(range(40, 100))
    model = Llama(str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True)
    model.eval(tokens)
    expected = tiny_repo.reference_logits(tokens)
    assert expected.std() > 1
    np.testing.assert_allclose(model.scores[: len(tokens)], expected, atol=0.03)


def test_a_sentencepiece_tokenizer_merges_by_rank_and_falls_back_to_bytes(hub, catalog):
    hub.repos["org/m"] = tiny_repo.repository(tokenizer=tiny_repo.sentencepiece_tokenizer())
    vocabulary = LlamaVocabulary.open(catalog.fetch_checkpoint("org/m:Q4_0"))
    pieces = [vocabulary.pieces[token] for token in vocabulary.encode("abcé")]
    assert pieces == [b" a", b"bc", b"\xc3", b"\xa9"]


def test_another_architecture_is_refused_before_its_weights_download(hub, catalog):
    hub.repos["org/m"] = tiny_repo.repository(CONFIG | {"architectures": ["Qwen3ForCausalLM"]})
    with pytest.raises(DownloadError, match="cannot be converted: its architecture is Qwen3"):
        catalog.fetch_checkpoint("org/m:Q4_0")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        (SMOLLM3 | {"no_rope_layers": [1, 0, 1, 0]}, "every fourth"),
        (SMOLLM3 | {"no_rope_layer_interval": 2}, "every fourth"),
        (SMOLLM3 | {"rope_scaling": tiny_repo.ROPE}, "llama3"),
    ],
)
def test_a_model_that_would_compute_wrongly_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        shape_of(CONFIG | change, {}.get)


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "x"}}},
        {"model": {"type": "Unigram"}},
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_match_is_refused(change):
    with pytest.raises(ValueError, match="its tokenizer"):
        tokenizer_of(tiny_repo.byte_level_tokenizer() | change, VOCABULARY)


def test_missing_or_truncated_weights_are_named(tmp_path):
    shape, path = shape_of(CONFIG, {}.get), tmp_path / "model.safetensors"
    weights = tiny_repo.random_weights()
    path.write_bytes(tiny_repo.safetensors_of(weights)[:-1])
    with pytest.raises(ValueError, match="truncated"):
        read_tensors([path], shape)
    del weights["lm_head"]
    path.write_bytes(tiny_repo.safetensors_of(weights))
    with pytest.raises(ValueError, match="lack output"):
        read_tensors([path], shape)


def test_smollm2_keeps_its_vocabulary_and_chat_template(small_model):
    header, vocabulary = read_header(small_model), LlamaVocabulary.open(small_model)
    assert (header.architecture, vocabulary.size) == ("llama", 49152)
    assert vocabulary.pieces[header.metadata["tokenizer.ggml.eos_token_id"]] == b"<|im_end|>"
    assert header.metadata["tokenizer.ggml.pre"] == "smollm"
    assert "<|im_start|>" in header.metadata["tokenizer.chat_template"]
