"""What evaluation harnesses and editors ask of the real engine, on a generated model."""

import pytest

from tests.support.server import serve_model, stream_events
from tests.support.tiny_models import tiny_prompt, write_tiny_model
from tests.support.tiny_vocabulary import END, MASK

PROMPT = list(tiny_prompt(70))


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    home = tmp_path_factory.mktemp("scoring")
    with serve_model(home, write_tiny_model(home, "llama"), options={"batch_size": 32}) as server:
        yield server.http


def choices(http, **fields):
    asked = {"logprobs": 2, "temperature": 0, "return_token_ids": True, **fields}
    return http.post("/v1/completions", json=asked).raise_for_status().json()["choices"]


def streamed(http, path, **fields):
    with http.stream("POST", path, json={"stream": True, **fields}) as response:
        return list(stream_events(response))


def test_an_echoed_text_scores_as_it_did_when_it_was_written(http):
    (written,) = choices(http, prompt=PROMPT, max_tokens=8)
    whole = PROMPT + written["token_ids"]
    scored = choices(http, prompt=[whole, PROMPT[:1], whole], max_tokens=0, echo=True, n=2)
    scores = [each["logprobs"]["token_logprobs"] for each in scored]
    assert list(map(len, scores)) == [78, 78, 1, 1, 78, 78]
    for each in (scores[0], scores[1], scores[5]):
        assert [index for index, score in enumerate(each) if score is None] == [0]
        assert each[70:] == pytest.approx(written["logprobs"]["token_logprobs"], abs=0.02)


def test_a_stream_scores_the_prompt_as_a_whole_reply_does(http):
    asked = {"prompt": PROMPT, "max_tokens": 2, "echo": True, "logprobs": 0, "temperature": 0}
    chunks = streamed(http, "/v1/completions", return_progress=True, **asked)
    parts = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    scores = [score for part in parts if part for score in part["token_logprobs"]]
    (whole,) = choices(http, **asked)
    assert len(scores) == 72
    assert scores[1:] == pytest.approx(whole["logprobs"]["token_logprobs"][1:], abs=0.02)


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_progress_rises_to_the_whole_prompt(http, path):
    asked = {"prompt": PROMPT, "max_tokens": 1, "cache_prompt": False, "return_progress": True}
    chunks = streamed(http, path, **asked)
    done = [each["prompt_progress"]["processed"] for each in chunks if "prompt_progress" in each]
    assert len(done) > 2
    assert (done, done[-1]) == (sorted(done), 70)


def test_a_large_echo_is_the_same_streamed_and_whole_and_is_sent_in_pieces(http):
    asked = {"prompt": list(tiny_prompt(500)), "echo": True, "logprobs": 20, "max_tokens": 0}
    whole = http.post("/v1/completions", json=asked | {"n": 3})
    assert whole.headers["transfer-encoding"] == "chunked"
    chunks = streamed(http, "/v1/completions", **asked, n=3)
    parts = sorted((chunk["choices"][0] for chunk in chunks), key=lambda choice: choice["index"])
    assert parts == whole.json()["choices"]
    assert {len(each) for part in parts for each in part["logprobs"].values()} == {500}


def test_vllms_fields_shape_the_reply(http):
    def ids(**fields):
        return choices(http, **{"prompt": PROMPT, "max_tokens": 8} | fields)[0]["token_ids"]

    plain = ids()
    word = http.post("/detokenize", json={"tokens": plain[:1]}).json()["content"].strip()
    assert ids(stop_token_ids=[plain[3]]) == plain[: plain.index(plain[3]) + 1]
    assert plain[0] not in ids(bad_words=[word])
    assert set(ids(allowed_token_ids=[70, 71])) <= {70, 71}
    assert len(ids(logit_bias={END: 100}, min_tokens=5)) == 5
    assert ids(truncate_prompt_tokens=9) == ids(prompt=PROMPT[-9:]) != plain
    for skip, text in ((True, ""), (False, "<|mask|>")):
        asked = {"allowed_token_ids": [MASK], "skip_special_tokens": skip, "max_tokens": 1}
        assert choices(http, prompt=PROMPT, **asked)[0]["text"] == text


def test_a_cache_salt_keeps_a_prefix_from_those_without_it(http):
    def cached(salt):
        asked = {"prompt": PROMPT[::-1], "max_tokens": 1, "cache_salt": salt}
        return http.post("/v1/completions", json=asked).json()["timings"]["cache_n"]

    assert [cached(salt) > 0 for salt in ("a", "b", None, "a")] == [False, False, False, True]


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 17},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [10**6]},
        {"bad_words": [""]},
        {"samplers": ["top_a"]},
        {"xtc_probability": 2},
        {"use_beam_search": True},
    ],
)
def test_a_bad_field_is_refused_by_name(http, fields):
    response = http.post("/v1/completions", json={"prompt": PROMPT, **fields})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(*fields)


def test_every_dialect_applies_llama_cpps_samplers(http):
    said = [{"role": "user", "content": "ba be"}]

    def texts(**fields):
        fields |= {"temperature": 0}
        chat = {"messages": said, "max_tokens": 12, **fields}
        ollama = {"messages": said, "stream": False, "options": {"num_predict": 12, **fields}}
        responses = {"input": said, "max_output_tokens": 12, **fields}
        return [
            http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"],
            http.post("/v1/messages", json=chat).json()["content"],
            http.post("/v1/responses", json=responses).json()["output"][0]["content"],
            http.post("/api/chat", json=ollama).json()["message"],
            http.post("/completion", json={"prompt": PROMPT, **chat}).json()["content"],
        ]

    changed = texts(xtc_probability=1, xtc_threshold=0.001)
    assert all(plain != other for plain, other in zip(texts(), changed, strict=True))
