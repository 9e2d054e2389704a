"""Everything that the last release offered is still offered, and all that it stored still opens."""

import inspect
import json
import pkgutil
import re
import shutil

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from foredraft.cli.main import app

CHAT = {
    "model": "default",
    "messages": [{"role": "user", "content": "Go on: ba be bi bo"}],
    "max_tokens": 60,
    "temperature": 0,
}


@pytest.fixture
def promised(released):
    """The lines of one kind in surface.txt, without that word."""
    lines = [line.split(" ", 1) for line in (released / "surface.txt").read_text().splitlines()]
    kinds = {"command", "flag", "route", "field", "reply", "metric", "recipe", "python"}
    assert {kind for kind, _ in lines} == kinds, "Each kind of line needs a test here"
    return lambda wanted: {rest for kind, rest in lines if kind == wanted}


@pytest.fixture
def foredraft(tmp_path):
    """Runs a command with `tmp_path` as its home, and returns what it printed."""

    def run(*arguments):
        environment = {"FOREDRAFT_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=environment)
        assert result.exit_code == 0, (result.output, result.exception)
        assert arguments[0] != "check" or "warning" not in result.stderr
        return result.stdout

    return run


def dotted(document, prefix=""):
    """Every key at every depth, with its value."""
    for key, value in document.items():
        yield prefix + key, value
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")


def test_every_command_and_flag_is_still_there(promised):
    commands = typer.main.get_command(app).commands
    flags = {
        f"{name} {flag}"
        for name, command in commands.items()
        for parameter in command.get_params(typer.Context(command))
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    assert promised("command") - commands.keys() == set()
    assert promised("flag") - flags == set()


def test_every_route_and_field_is_still_there(promised, medusa_server):
    document = medusa_server.http.get("/openapi.json").json()

    def fields_of(schema):
        if "$ref" in schema:
            return fields_of(document["components"]["schemas"][schema["$ref"].split("/")[-1]])
        members = [*schema.get("anyOf", ()), *schema.get("allOf", ())]
        return set(schema.get("properties", ())).union(*map(fields_of, members))

    def unnamed(route):
        return re.sub(r"\{.*?\}", "{}", route)

    routes, fields = set(), set()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            routes.add(unnamed(f"{method.upper()} {path}"))
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                fields |= {f"{path} {name}" for name in fields_of(schema)}
    assert set(map(unnamed, promised("route"))) - routes == set()
    assert promised("field") - fields == set()


def test_every_key_of_a_reply_and_every_metric_is_still_there(promised, medusa_server):
    http = medusa_server.http
    chat = http.post("/v1/chat/completions", json=CHAT).json()
    (model,) = http.get("/v1/stats").json()["models"]
    keys = dict(dotted({"chat": chat, "stats": {"models": model}}))
    metrics = {
        family.name + ("_total" if family.type == "counter" else "")
        for family in text_string_to_metric_families(http.get("/metrics").text)
        if family.samples
    }
    assert promised("reply") - keys.keys() == set()
    assert promised("metric") - metrics == set()


def test_every_python_name_and_argument_is_still_there(promised):
    missing = set()
    for line in promised("python"):
        name, _, argument = line.removesuffix(")").partition("(")
        offered = pkgutil.resolve_name(name)
        if argument:
            arguments = getattr(offered, "model_fields", inspect.signature(offered).parameters)
            missing |= set() if argument in arguments else {line}
    assert missing == set()


def test_every_recipe_key_is_still_read(promised, released, foredraft):
    every_key_set = released / "resolved" / "saved-draft.json"
    read = dict(dotted(json.loads(foredraft("check", every_key_set))))
    assert promised("recipe") - read.keys() == set()


def test_saved_recipes_resolve_to_the_same_values(released, foredraft, tmp_path):
    saved = sorted((released / "recipes").glob("*.json"))
    assert saved
    (tmp_path / "recipes").mkdir()
    for path in saved:
        shutil.copy(path, tmp_path / "recipes")
        then = dotted(json.loads((released / "resolved" / path.name).read_text()))
        then = {key: value for key, value in then if not isinstance(value, dict | None)}
        now = dict(dotted(json.loads(foredraft("check", path.stem))))
        assert {key: now.get(key) for key in then} == then


def test_saved_medusa_heads_load_and_draft(medusa_server):
    def chat(spec_type):
        body = CHAT | {"speculative_config": {"spec_type": spec_type}}
        return medusa_server.http.post("/v1/chat/completions", json=body).json()

    drafted, plain = chat("draft-medusa"), chat("none")
    assert drafted["speculation"]["by_drafter"]["draft-medusa"]["accepted_tokens"] > 0
    assert drafted["choices"] == plain["choices"]


def test_saved_traces_replay_with_their_cost_curve(released, foredraft, tmp_path):
    traces, report = released / "traces.jsonl", tmp_path / "report.json"
    foredraft("bench", "--replay", traces, "--config", "suffix", "--json", report)
    (trace,) = map(json.loads, traces.read_text().splitlines())
    results = {result["label"]: result for result in json.loads(report.read_text())["results"]}
    assert results.keys() == {"none", "suffix"}
    assert results["none"]["decode_speed"]["value"] == pytest.approx(
        1 / trace["cost_curve"][0][1], rel=0.2
    )
