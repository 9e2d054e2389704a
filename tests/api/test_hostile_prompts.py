"""Schemas, grammars and texts that crash native code or keep it busy."""

import contextlib

import psutil
import pytest

from foredraft.contracts.recipe import MAX_DRY_BREAKERS
from tests.api.asking import CHAT, engine_request, refusal, saying
from tests.chat.samples import chain
from tests.support.server import PUPPET_ENGINE, serve_model


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    with serve_model(tmp_path_factory.mktemp("home"), small_model, engine=PUPPET_ENGINE) as server:
        yield server


def holding(schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    return {"response_format": wanted}


def test_a_chain_of_a_thousand_definitions_is_answered(server):
    source = engine_request(server, **holding(chain(1000, dict)))["grammar"]["source"]
    assert "integer" in source
    assert len(source) < 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (holding(chain(8000, lambda link: {"type": "array", "items": link})), "response_format"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar"),
        (
            {"grammar": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(30_000))},
            "grammar",
        ),
        (
            {
                "grammar": "root ::= r0\n"
                + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(9000))
                + 'r9000 ::= "a"'
            },
            "grammar",
        ),
    ],
    ids=["nested definitions", "nested parentheses", "chained Lark", "chained GBNF"],
)
def test_a_grammar_past_the_limits_is_refused_and_the_next_is_compiled(server, fields, param):
    assert refusal(server.http.post(CHAT, json=saying("hi", **fields)))["param"] == param
    assert "start" in engine_request(server, grammar='root ::= "a"')["grammar"]["lark"]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_a_text_that_cannot_fit_is_refused_without_being_tokenized(server, path):
    text = " " * 15_000_000
    error = refusal(server.http.post(path, json=saying(text) if path == CHAT else {"prompt": text}))
    assert error["code"] == "context_length_exceeded"
    assert "1024 tokens. However, the prompt has about" in error["message"]


def test_killed_prompt_processes_are_replaced(server):
    engine_request(server)
    children = psutil.Process(server.process.pid).children(recursive=True)
    killed = [child for child in children if "sandbox" in child.cmdline()]
    assert killed
    for child in killed:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    statuses = [server.http.post(CHAT, json=saying("hi")).status_code for _ in range(2)]
    assert statuses in ([200, 200], [503, 200])


def test_a_request_takes_as_many_dry_breakers_as_a_recipe(server):
    breakers = [str(number) for number in range(MAX_DRY_BREAKERS)]
    asked = engine_request(server, dry_sequence_breakers=breakers, max_tokens=None)
    assert asked["sampling"]["dry_sequence_breakers"] == breakers
    response = server.http.post(CHAT, json=saying("hi", dry_sequence_breakers=[*breakers, "x"]))
    assert str(MAX_DRY_BREAKERS) in refusal(response)["message"]


def test_dry_breakers_may_come_as_json_text(server):
    asked = engine_request(server, dry_sequence_breakers=r'["\n", "\""]', max_tokens=None)
    assert asked["sampling"]["dry_sequence_breakers"] == ["\n", '"']
    response = server.http.post(CHAT, json=saying("hi", dry_sequence_breakers="a, b"))
    assert refusal(response)["param"] == "dry_sequence_breakers"
