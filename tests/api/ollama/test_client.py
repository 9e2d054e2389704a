"""Through the official client."""

import json

import ollama
import pytest

from tests.support.retrieval_server import DOCUMENTS, QUERY
from tests.support.tool_server import CONTEXT, TWO_CALLS, says


@pytest.fixture(scope="module")
def client(retrieval):
    return ollama.Client(retrieval.url, trust_env=False)


def user(text):
    return [{"role": "user", "content": text}]


def weather(city: str) -> str:
    """The weather in a city."""


def test_it_lists_and_describes_the_models(client):
    models = {each.model: each for each in client.list().models}
    assert next(iter(models)) == "small"
    details = models["small"].details
    assert (details.family, details.parameter_size) == ("llama", "135M")
    assert details.quantization_level == "Q4_0"
    shown = client.show("small:latest")
    assert shown.modelinfo["llama.context_length"] == CONTEXT
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert "insert" in client.show("coder").capabilities
    assert client.show("embedder").capabilities == ["embedding"]


def test_a_stream_joins_to_the_whole_reply(client):
    asked = {"model": "small:latest", "messages": user(says("<think>Hm.</think>Så är det 🤗"))}
    whole, chunks = client.chat(**asked), list(client.chat(**asked, stream=True))
    assert (whole.message.thinking, whole.message.content) == ("Hm.", "Så är det 🤗")
    assert "".join(chunk.message.content for chunk in chunks) == whole.message.content
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == "Hm."
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert (chunks[-1].done_reason, chunks[-1].eval_count) == ("stop", whole.eval_count)


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_come_whole_and_their_results_go_back(client, stream):
    reply = client.chat("small", user(TWO_CALLS), tools=[weather], stream=stream)
    (said,) = [each.message for each in (reply if stream else [reply]) if each.message.tool_calls]
    assert [call.function.arguments for call in said.tool_calls] == [
        {"city": "Oslo"},
        {"city": "Lima"},
    ]
    results = [
        {"role": "tool", "tool_name": "weather", "content": text} for text in ("3", "<<21>>")
    ]
    history = [*user("Weather?"), said, *results]
    assert client.chat("small", history, tools=[weather]).message.content == "21"


def engine_request(reply):
    return json.loads(reply.response)


def test_options_reach_the_engine(client):
    options = {"temperature": 0.4, "top_k": 3, "seed": 5, "stop": ["\0"], "num_predict": 3000}
    asked = engine_request(client.generate("small", "[describe]", system="Be so.", options=options))
    assert asked["sampling"].items() >= {"temperature": 0.4, "top_k": 3, "seed": 5}.items()
    assert (asked["max_tokens"], asked["stop"][0]) == (3000, "\0")
    assert "system\nBe so." in asked["prompt_text"]


def test_raw_and_suffix_skip_the_template(client):
    raw = engine_request(client.generate("small", "[describe]", raw=True, format="json"))
    assert (raw["prompt_text"], raw["grammar"]["param"]) == ("[describe]", "format")
    filled = engine_request(client.generate("coder", "[describe]", suffix="end"))
    assert filled["prompt_text"] == "<fim_prefix>[describe]<fim_suffix>end<fim_middle>"


def test_a_reply_names_the_options_that_had_no_effect(retrieval):
    options = {"num_predict": 2, "num_ctx": 99, "typical_p": 0.5, "tfs_z": 1}
    asked = {"model": "small", "prompt": "[endless]", "stream": False, "options": options}
    reply = retrieval.http.post("/api/generate", json=asked).json()
    assert (reply["done_reason"], reply["ignored"]) == ("length", ["num_ctx"])


def test_an_empty_request_loads_or_unloads(client):
    assert client.generate("coder").done_reason == "load"
    assert {each.model: each.context_length for each in client.ps().models}["coder"] == 1024
    assert client.chat("coder", keep_alive=0).done_reason == "unload"
    assert "coder" not in [each.model for each in client.ps().models]


def test_it_embeds(client):
    query, *others = client.embed("nomic-embed-text:latest", [QUERY, *DOCUMENTS]).embeddings
    scores = [sum(a * b for a, b in zip(query, other, strict=True)) for other in others]
    assert scores.index(max(scores)) == 1
    assert len(client.embeddings("embedder", QUERY).embedding) == 384
    assert client.embed("embedder", "word " * 600).prompt_eval_count == 512
    with pytest.raises(ollama.ResponseError, match="too large"):
        client.embed("embedder", "word " * 600, truncate=False)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "absent"}, 404, "does not exist"),
        ({"template": "{{ .Prompt }}"}, 400, "template"),
        ({"context": [1, 10**9]}, 400, "context"),
        ({"context": [1, 2], "raw": True}, 400, "context"),
        ({"options": {"top_p": 7}}, 400, "top_p"),
    ],
)
def test_an_error_is_a_sentence(client, fields, status, words):
    with pytest.raises(ollama.ResponseError) as raised:
        client.generate(**{"model": "small", "prompt": "Hi", **fields})
    assert raised.value.status_code == status
    assert words in raised.value.error


def test_a_failure_in_mid_stream_is_raised(client):
    with pytest.raises(ollama.ResponseError, match="tangled"):
        list(client.generate("coder", "[raise]", raw=True, stream=True))
