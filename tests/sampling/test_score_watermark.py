"""`foredraft score-watermark`, on text that SmolLM2-135M wrote through the real server."""

import json

import pytest
from typer.testing import CliRunner

from foredraft.cli.main import app
from foredraft.contracts.errors import InvalidRequestError
from tests.support.server import serve_model, write_recipe

WATERMARK = {"keys": list(range(12)), "ngram_len": 4}


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_HOME", str(tmp_path / "scorer"))


def score(data, *options):
    arguments = ["score-watermark", "-", "--json", *options]
    return json.loads(CliRunner().invoke(app, arguments, data, catch_exceptions=False).stdout)


def test_a_marked_reply_is_told_from_an_unmarked_one(tmp_path, small_model):
    body = {"model": "small", "prompt": "Once upon a time", "max_tokens": 60, "seed": 1}
    with serve_model(tmp_path, small_model) as server:
        replies = [
            server.http.post("/v1/completions", json={**body, "ignore_eos": True, **fields})
            for fields in ({"watermark": WATERMARK}, {})
        ]
    marked, unmarked = (reply.json()["choices"][0]["text"] for reply in replies)
    recipe = write_recipe(tmp_path, "marked", small_model, sampling={"watermark": WATERMARK})
    result = score(marked.encode(), f"--model={recipe}")
    assert result["watermarked"]
    assert score(marked.replace("\n", "\r\n").encode("utf-16"), f"--model={recipe}") == result
    assert not score(unmarked.encode(), f"--model={recipe}")["watermarked"]
    assert not score(marked.encode(), f"--model={recipe}", "--keys=20,21,22")["watermarked"]


@pytest.mark.parametrize(
    ("options", "fault"),
    [([], "Give --keys"), (["--keys=1,x"], "--keys: "), (["--keys=1"], "at least 5 tokens")],
)
def test_what_cannot_be_scored_says_why(small_model, options, fault):
    with pytest.raises(InvalidRequestError, match=fault):
        score(b"Hello", f"--model={small_model}", *options)
