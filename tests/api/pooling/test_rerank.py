import pytest

from tests.api.asking import refusal
from tests.support.retrieval_server import DOCUMENTS, QUERY


def rerank(server, path="/v1/rerank", **fields):
    return server.http.post(path, json={"model": "reranker", "query": QUERY, **fields})


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/api/v1/reranking"])
def test_the_document_that_answers_comes_first(retrieval, path):
    results = rerank(retrieval, path, documents=DOCUMENTS).json()["results"]
    assert [each["index"] for each in results] == [1, 2, 0]
    assert results[0]["relevance_score"] > results[1]["relevance_score"] + 1


def test_scores_are_those_that_the_model_card_gives_for_transformers(retrieval):
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
        "Berlin is well known for its museums.",
    ]
    reply = rerank(retrieval, query="How many people live in Berlin?", documents=documents)
    scores = [each["relevance_score"] for each in reply.json()["results"]]
    assert scores == pytest.approx([8.607, -4.320], abs=0.02)


def test_top_n_keeps_the_best_with_their_text(retrieval):
    documents = [{"text": text} for text in DOCUMENTS]
    (best,) = rerank(retrieval, documents=documents, top_n=1, return_documents=True).json()[
        "results"
    ]
    assert best["document"] == {"text": DOCUMENTS[1]}
    (same,) = rerank(retrieval, texts=DOCUMENTS, top_n=1, return_text=True).json()
    assert same == {"index": 1, "score": best["relevance_score"], "text": DOCUMENTS[1]}


def test_a_pair_is_laid_out_as_bert_was_trained(retrieval):
    usage = rerank(retrieval, query="a b", documents=["c", "d e"]).json()["usage"]
    assert usage["prompt_tokens"] == len(
        ["[CLS]", "a", "b", "[SEP]", "c", "[SEP]", "[CLS]", "a", "b", "[SEP]", "d", "e", "[SEP]"]
    )


def test_a_long_document_is_cut_only_on_request(retrieval):
    asked = {"query": "a", "documents": ["word " * 600]}
    assert refusal(rerank(retrieval, **asked))["param"] == "documents[0]"
    assert rerank(retrieval, **asked, truncate=True).json()["usage"]["total_tokens"] == 512
    assert rerank(retrieval, **asked, max_tokens_per_doc=6).json()["usage"]["total_tokens"] == 10
    assert rerank(retrieval, **asked, truncate_prompt_tokens=9).json()["usage"]["total_tokens"] == 9


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "documents"),
        ({"documents": []}, "documents"),
        ({"documents": [1]}, "documents[0]"),
        ({"documents": ["a"], "query": "word " * 600, "truncate": True}, "query"),
        ({"documents": ["a"], "model": "embedder"}, "model"),
    ],
)
def test_a_bad_field_is_named(retrieval, fields, param):
    assert refusal(rerank(retrieval, **fields))["param"] == param
