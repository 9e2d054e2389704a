"""What evaluation harnesses and editors ask of the real engine, on a generated model."""

import pytest

from tests.support.server import serve_model, stream_events
from tests.support.tiny_models import tiny_prompt, write_tiny_model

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
