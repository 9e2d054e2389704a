"""The same requests on the same files in llama.cpp's own server. Run with -s to see the figures."""

import numpy as np
from gguf import GGUFWriter

from foredraft.contracts.gguf_header import read_header
from tests.support.llama_server import llama_server, needs_llama_server
from tests.support.retrieval_server import DOCUMENTS, QUERY
from tests.support.server import serve_model

pytestmark = needs_llama_server

RANK, SCALE = 4, 0.75


def write_adapter(path, model):
    """A random LoRA on every layer's attention output and last feed-forward matrix."""
    random, writer = np.random.default_rng(0), GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 2.0 * RANK)
    for name, tensor in read_header(model).tensors.items():
        if name.endswith(("attn_output.weight", "ffn_down.weight")):
            inputs, outputs = tensor.shape
            for part, shape in (("a", (RANK, inputs)), ("b", (outputs, RANK))):
                matrix = random.normal(0, 0.09, shape).astype(np.float32)
                writer.add_tensor(f"{name}.lora_{part}", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def post(http, path, **fields):
    return http.post(path, json=fields).raise_for_status().json()


def continuations(http, **fields):
    """For each prompt: the likeliest next tokens' logprobs, and the text."""
    prompts = ["The capital of France is", "def fibonacci(n):", "One, two, three,"]
    fields |= {"n_predict": 6, "temperature": 0, "n_probs": 20, "cache_prompt": False}
    results = [post(http, "/completion", prompt=prompt, **fields) for prompt in prompts]
    tops = [result["completion_probabilities"][0]["top_logprobs"] for result in results]
    logprobs = {(n, each["id"]): each["logprob"] for n, top in enumerate(tops) for each in top}
    return logprobs, [result["content"] for result in results]


def distance(first, second):
    return np.mean([abs(first[key] - second[key]) for key in first.keys() & second.keys()])


def test_an_adapter_changes_the_output_as_it_does_there(tmp_path, small_model):
    adapter = write_adapter(tmp_path / "adapter.gguf", small_model)
    flags = ["--lora-scaled", f"{adapter}:{SCALE}", "-c", 256, "-np", 1, "-fa", "on"]
    with llama_server(tmp_path / "log", small_model, *flags) as peer:
        theirs, their_texts = continuations(peer)
        base, base_texts = continuations(peer, lora=[{"id": 0, "scale": 0}])
    options = {"lora": [{"path": str(adapter), "scale": SCALE}], "ctx_size": 256}
    # Other kernels round differently, which parts two greedy texts at the first near tie.
    options |= {"kernels": "stock", "flash_attn": True}
    with serve_model(tmp_path, small_model, options=options) as server:
        ours, our_texts = continuations(server.http)
    print(distance(ours, theirs), distance(base, theirs), our_texts, their_texts, base_texts)
    assert distance(ours, theirs) < distance(base, theirs) / 5
    assert our_texts == their_texts != base_texts


def test_infill_and_tokenizing_give_the_same_prompts(tmp_path, retrieval, moe_model):
    extra = [{"filename": "a.py", "text": "def add(a, b): pass\n"}]
    asked = {"input_prefix": "x = a", "prompt": "dd(", "input_suffix": ")\n", "input_extra": extra}
    text = {"content": "Så <fim_prefix> 媽\n\n", "with_pieces": True, "add_special": True}
    with llama_server(tmp_path / "log", moe_model, "-c", 4096, "-np", 1, "--no-warmup") as peer:
        answers = [
            (
                post(http, "/infill", model="coder", n_predict=1, **asked)["prompt"],
                post(http, "/tokenize", model="coder", **text),
            )
            for http in (retrieval.http, peer)
        ]
    assert answers[0] == answers[1]


def test_embeddings_and_the_best_document_agree(
    tmp_path, retrieval, embedding_model, reranking_model
):
    def embed(http):
        data = post(http, "/v1/embeddings", model="embedder", input=DOCUMENTS)["data"]
        return np.array([each["embedding"] for each in data])

    def rerank(http):
        results = post(http, "/rerank", model="reranker", query=QUERY, documents=DOCUMENTS)
        return results["results"][0]["index"]

    with llama_server(tmp_path / "log", embedding_model, "--embeddings") as peer:
        assert np.sum(embed(retrieval.http) * embed(peer), axis=1).min() > 0.999
    with llama_server(tmp_path / "log", reranking_model, "--reranking") as peer:
        # Its scores differ, since it gives a document the query's segment.
        assert rerank(retrieval.http) == rerank(peer)
