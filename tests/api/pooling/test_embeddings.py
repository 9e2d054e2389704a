from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from tests.api.asking import CHAT, refusal, saying
from tests.support.retrieval_server import DOCUMENTS, QUERY
from tests.support.server import write_recipe

LONG = "word " * 600


def post(server, path="/v1/embeddings", **fields):
    return server.http.post(path, json={"model": "embedder", **fields})


def embed(server, inputs, **fields):
    response = post(server, input=inputs, **fields)
    assert response.status_code == 200, response.text
    return np.array([each["embedding"] for each in response.json()["data"]])


def test_the_openai_client_gets_unit_vectors_that_find_the_answer(retrieval):
    with retrieval.openai() as client:
        reply = client.embeddings.create(model="embedder", input=[QUERY, *DOCUMENTS])
    vectors = np.array([each.embedding for each in reply.data])
    assert vectors.shape == (4, 384)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert np.argmax(vectors[1:] @ vectors[0]) == 1
    assert np.allclose(embed(retrieval, [QUERY, *DOCUMENTS]), vectors, atol=1e-6)


def test_a_text_is_wrapped_in_the_models_markers_and_stays_text(retrieval):
    assert post(retrieval, input="hello").json()["usage"]["prompt_tokens"] == 3
    assert np.allclose(embed(retrieval, "hello"), embed(retrieval, [101, 7592, 102]))
    assert post(retrieval, input="[SEP]").json()["usage"]["prompt_tokens"] == 5


def test_token_ids_of_openais_vocabulary_are_refused(retrieval):
    with retrieval.openai() as client:
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
            client.embeddings.create(model="embedder", input=[[15339, 1917]])
        own = client.embeddings.create(model="embedder", input=[[101, 7592, 102]])
    assert np.allclose(own.data[0].embedding, embed(retrieval, "hello")[0], atol=1e-6)


def test_concurrent_requests_get_what_each_gets_alone(retrieval):
    texts = [f"{DOCUMENTS[n % 3]} {'and so on ' * n}" for n in range(12)]
    alone = np.concatenate([embed(retrieval, text) for text in texts])
    with ThreadPoolExecutor(4) as threads:
        parts = threads.map(lambda n: embed(retrieval, texts[n : n + 3]), range(0, 12, 3))
    assert np.sum(np.concatenate(list(parts)) * alone, axis=1).min() > 0.9999


def test_dimensions_keeps_the_first_ones_at_unit_length(retrieval):
    (first,) = embed(retrieval, QUERY)[:, :32]
    assert np.allclose(embed(retrieval, QUERY, dimensions=32), first / np.linalg.norm(first))


def test_a_long_input_is_cut_only_on_request(retrieval):
    error = refusal(post(retrieval, input=["short", LONG]))
    assert error["param"] == "input[1]"
    assert "512" in error["message"]
    assert np.allclose(embed(retrieval, LONG, truncate=True), embed(retrieval, "word " * 510))


@pytest.mark.parametrize(("tokens", "words"), [(7, 5), (-1, 510), (9000, 510)])
def test_vllms_field_cuts_an_input_to_a_length_that_counts_its_markers(retrieval, tokens, words):
    cut = embed(retrieval, LONG, truncate_prompt_tokens=tokens)
    assert np.allclose(cut, embed(retrieval, "word " * words))


def test_llama_servers_route_gives_a_matrix_for_each_input(retrieval):
    pooled = post(retrieval, "/embeddings", content=["a", "b c"]).json()
    assert [np.shape(each["embedding"]) for each in pooled] == [(1, 384), (1, 384)]
    by_token = post(retrieval, "/embedding", model="unpooled", content=["a", "b c"]).json()
    assert [np.shape(each["embedding"]) for each in by_token] == [(3, 384), (4, 384)]
    mean = np.mean(by_token[1]["embedding"], axis=0)
    assert np.allclose(mean / np.linalg.norm(mean), pooled[1]["embedding"][0], atol=1e-3)
    assert post(retrieval, "/embeddings", input="a").json()["object"] == "list"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": [[]]}, "input[0]"),
        ({"input": [30522]}, "input"),
        ({"input": "word " * 400_000}, "input"),
        ({"input": [1, [2]]}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a", "dimensions": 385}, "dimensions"),
        ({"input": "a", "model": "small"}, "model"),
        ({"input": "a", "model": "reranker"}, "model"),
        ({"input": "a", "model": "unpooled"}, "model"),
    ],
)
def test_a_bad_field_is_named(retrieval, fields, param):
    assert refusal(post(retrieval, **fields))["param"] == param


def test_an_embedder_does_not_chat(retrieval):
    error = refusal(retrieval.http.post(CHAT, json=saying("Hi", model="embedder")))
    assert "/v1/embeddings" in error["message"]


def test_an_embedder_and_a_reranker_leave_the_chat_model_loaded(retrieval):
    retrieval.http.post(CHAT, json=saying("Hi")).raise_for_status()
    embed(retrieval, "a")
    post(retrieval, "/rerank", model="reranker", query="a", documents=["b"]).raise_for_status()
    loaded = retrieval.http.get("/api/v1/health").json()["all_models_loaded"]
    kinds = {each["model_name"]: each["type"] for each in loaded}
    assert (
        kinds.items() >= {"small": "llm", "embedder": "embedding", "reranker": "reranking"}.items()
    )
    assert post(retrieval, model="default", input="a").json()["model"] == "embedder"
    assert "Unloaded small" not in retrieval.log


@pytest.mark.parametrize("dialect", ["openai", "ollama"])
def test_langchain_retrieves_and_answers(retrieval, dialect):
    if dialect == "openai":
        where = {"base_url": f"{retrieval.url}/v1", "api_key": "unused"}
        embedder = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **where)
        chat = ChatOpenAI(model="small", **where)
    else:
        embedder = OllamaEmbeddings(model="nomic-embed-text", base_url=retrieval.url)
        chat = ChatOllama(model="small", base_url=retrieval.url)
    retriever = InMemoryVectorStore.from_texts(DOCUMENTS, embedder).as_retriever()
    chain = retriever | (lambda found: f"Answer from <<{found[0].page_content}>>") | chat
    assert chain.invoke(QUERY).content == DOCUMENTS[1]


def test_an_id_that_only_the_wildcard_knows_goes_to_the_embedder(retrieval, small_model):
    embed(retrieval, "a")
    assert post(retrieval, model="text-embedding-3-small", input="a").status_code == 404
    recipe = write_recipe(retrieval.home / "recipes", "any", small_model, aliases=["*"])
    try:
        reply = post(retrieval, model="text-embedding-3-small", input="a")
    finally:
        recipe.unlink()
    assert reply.json()["model"] == "embedder"
