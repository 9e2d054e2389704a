"""Real models, converted from their published safetensors and run by llama.cpp itself."""

import numpy as np
import pytest
from llama_cpp import Llama

from foredraft.catalog.conversion.pipeline import shape_of
from foredraft.contracts.gguf_header import read_header

BERT = {
    "architectures": ["BertModel"],
    "vocab_size": 8,
    "max_position_embeddings": 8,
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
}
QUESTION = "How many people live in Berlin?"
ANSWER, ASIDE = "Berlin has 3,520,031 registered inhabitants.", "Berlin is known for its museums."


def load(path, **options):
    return Llama(str(path), n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False, **options)


def test_granite_keeps_its_experts_and_knows_a_capital(moe_model):
    header = read_header(moe_model)
    assert (header.setting("expert_count"), header.setting("expert_used_count")) == (32, 8)
    reply = load(moe_model).create_chat_completion(
        [{"role": "user", "content": "What is the capital of France? Answer in one word."}],
        max_tokens=4,
        temperature=0,
    )
    assert reply["choices"][0]["message"]["content"].startswith("Paris")


@pytest.mark.slow
def test_smollm3_adds_no_start_token_and_knows_a_capital(reasoning_model):
    assert read_header(reasoning_model).architecture == "smollm3"
    model = load(reasoning_model)
    assert model.tokenize(b"<think>Hello<|im_end|>", special=True) == [128002, 9906, 128012]
    reply = model.create_completion("The capital of France is", max_tokens=1, temperature=0)
    assert reply["choices"][0]["text"] == " Paris"


def test_minilm_puts_a_paraphrase_nearer_than_another_topic(embedding_model):
    model = load(embedding_model, embedding=True)
    assert model.tokenize("Héllo worlds".encode()) == [101, 7592, 8484, 102]
    texts = ["A man is eating food.", "Someone has a meal.", "The stock market fell."]
    first, alike, other = np.array(model.embed(texts, normalize=True))
    assert first @ alike > 0.4 > 0.1 > first @ other


def test_the_reranker_keeps_its_pooler_and_prefers_the_answer(reranking_model):
    model = load(reranking_model, embedding=True)
    answer, aside = (model.embed(f"{QUESTION}[SEP]{text}")[0] for text in (ANSWER, ASIDE))
    assert "cls.weight" in read_header(reranking_model).tensors
    assert answer > aside + 2


@pytest.mark.parametrize(
    ("change", "documents", "cause"),
    [
        ({"position_embedding_type": "relative_key"}, {}, "relative_key"),
        ({"architectures": ["BertForSequenceClassification"]}, {}, "several labels"),
        ({}, {"modules.json": [{"type": "sentence_transformers.models.Dense"}]}, "Dense module"),
        (
            {},
            {
                "modules.json": [{"type": "models.Pooling", "path": "p"}],
                "p/config.json": {"pooling_mode_max_tokens": True},
            },
            "max_tokens",
        ),
    ],
)
def test_a_bert_whose_vectors_would_be_wrong_is_refused(change, documents, cause):
    with pytest.raises(ValueError, match=cause):
        shape_of(BERT | change, documents.get)
