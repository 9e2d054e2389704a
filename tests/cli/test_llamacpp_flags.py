import json
import os

import pytest

from foredraft.cli.llamacpp_flags import split_flags
from tests.support.server import Server

OWN = {"--port": True, "--api-key": True, "--open-metrics": False}


@pytest.mark.parametrize(
    ("line", "rest", "flags"),
    [
        ("a -c 8 b --port 1", "a b --port 1", [("-c", ["8"])]),
        ("-ngl -1 -fa a", "a", [("-ngl", ["-1"]), ("-fa", [])]),
        ("-fa off --ctx_size=8 a", "a", [("-fa", ["off"]), ("--ctx-size", ["8"])]),
        ("--mlock a --open-metrics -t 2", "a --open-metrics", [("--mlock", []), ("-t", ["2"])]),
        ("--api-key -c -m a.gguf", "a.gguf --api-key -c", []),
        ("-hf o/r:Q4_0 -hff f.gguf", "o/r:f.gguf", []),
        ("--lora-scaled l.gguf 0.5 a", "a", [("--lora-scaled", ["l.gguf", "0.5"])]),
        ("-- -c", "-- -c", []),
    ],
)
def test_flags_are_told_from_models_and_from_our_own_options(line, rest, flags):
    assert split_flags(line.split(), OWN) == (rest.split(), flags)


def test_a_flags_path_starts_at_the_working_folder(run, tmp_path):
    status, output, _ = run("check", "smollm2-135m", "--lora", "l.gguf", "-c", "77", "-a", "x,y")
    recipe = json.loads(output)
    assert (status, recipe["aliases"], recipe["recipe_options"]["ctx_size"]) == (0, ["x", "y"], 77)
    assert recipe["recipe_options"]["lora"] == [{"path": str(tmp_path / "l.gguf"), "scale": 1}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--ctx-sise 8", "No such option"),
        ("--ssl-key-file k", "No such option"),
        ("-c big", '-c: is "big"'),
        ("-c", "-c needs a value"),
        ("smollm2-135m smollm2-1.7b --alias x", "--alias names one model"),
    ],
)
def test_a_mistake_stops_serve_before_it_starts(run, line, cause):
    status, _, errors = run("serve", *line.split())
    assert status == 2
    assert cause in errors


def test_offline_keeps_serve_from_downloading(run, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("foredraft.api.server.run_server", lambda *_, **__: None)
    assert run("serve", "--offline")[0] == 0
    assert os.environ["HF_HUB_OFFLINE"] == "1"


def test_llama_servers_command_line_serves_a_real_model(tmp_path, small_model):
    line = "-c 512 -t 1 -np 1 --temp 0 -n 3 --alias gpt-4o --jinja --override-kv a=int:1"
    with Server(tmp_path, "-m", small_model, *line.split()) as server:
        reply = server.openai().chat.completions.create(
            model="gpt-4o", messages=[{"role": "user", "content": "Count from one to twenty."}]
        )
        (model,) = server.http.get("/v1/stats").json()["models"]
    assert (reply.usage.completion_tokens, model["info"]["context_size"]) == (3, 512)
    assert any("--override-kv" in note for note in model["info"]["degraded"])
    assert "--override-kv" in server.log


def test_variables_are_flags_under_the_command_lines(run, monkeypatch):
    given = {"CTX_SIZE": "64", "N_PARALLEL": "2", "TOP_K": "5", "NO_MMAP": "1", "MLOCK": "0"}
    for name, value in (given | {"ALIAS": "old", "API_PREFIX": "/x"}).items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    _, output, errors = run("check", "smollm2-135m", "--top-k", "7", "-a", "new")
    recipe = json.loads(output)
    options = [recipe["recipe_options"][key] for key in ("ctx_size", "parallel", "mmap", "mlock")]
    assert options == [64, 2, False, False]
    assert (recipe["sampling"]["top_k"], recipe["aliases"]) == (7, ["new"])
    assert "--api-prefix" in errors


def test_variables_name_the_model_the_port_and_the_key(run, monkeypatch, small_model):
    given = {"LLAMA_ARG_MODEL": str(small_model), "LLAMA_ARG_PORT": "9", "LLAMA_API_KEY": "k"}
    monkeypatch.delenv("FOREDRAFT_PORT")
    monkeypatch.setattr(os, "environ", dict(os.environ) | given)
    started = []
    monkeypatch.setattr("foredraft.api.server.run_server", lambda *a, **_: started.extend(a))
    run("serve", "--models-max", "3")
    models, settings, _ = started
    assert (models, settings.port, list(settings.callers)) == ([str(small_model)], 9, ["k"])
    assert settings.max_loaded_models == 3
    os.environ["LLAMA_ARG_SSL_KEY_FILE"] = "key.pem"
    assert "plain HTTP" in run("serve")[2]
