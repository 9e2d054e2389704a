"""Listing and managing models, through the official client and through Ollama's own program."""

import json
import os
import shutil
import subprocess
import threading
from datetime import UTC, datetime

import ollama
import pytest

from tests.catalog.mock_hub import MockHub
from tests.chat.samples import THINKING
from tests.support.server import PATIENCE, PUPPET_ENGINE, serve_model, wait_until, write_recipe
from tests.webui.ggufs import write_gguf

CHECKPOINT = "hf.co/org/a-GGUF:Q4_0"


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    home = tmp_path_factory.mktemp("ollama")
    options, aliases = {"chat_template": THINKING}, ["llama3.2", "spare"]
    write_recipe(home / "recipes", "thinker", small_model, options=options, aliases=aliases)
    with MockHub() as hub:
        tiny = write_gguf(home / "tiny.gguf", "llama").read_bytes()
        hub.repos = {f"org/{name}-GGUF": {"m-Q4_0.gguf": tiny} for name in "ab"}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        online = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        keys = ("--api-key", "guest", "--admin-key", "admin")
        with serve_model(home, small_model, *keys, engine=PUPPET_ENGINE, env=online) as server:
            yield server
        hub.shutdown()


def client_of(server, key):
    return ollama.Client(server.url, trust_env=False, headers={"Authorization": f"Bearer {key}"})


@pytest.fixture(scope="module")
def client(server):
    return client_of(server, "admin")


def names(client):
    return [each.model for each in client.list().models]


def status_of(action, *arguments, **named):
    with pytest.raises(ollama.ResponseError) as raised:
        action(*arguments, **named)
    return raised.value.status_code, raised.value.error


def test_aliases_are_listed_with_capabilities_and_deleted_alone(server, client):
    listed = server.http.get("/api/tags", headers={"x-api-key": "guest"}).json()["models"]
    able = {each["name"]: each["capabilities"] for each in listed}
    assert able["llama3.2"] == client.show("thinker").capabilities == [*able["small"], "thinking"]
    client.delete("spare")
    assert {"thinker", "llama3.2", "spare"} & {*names(client)} == {"thinker", "llama3.2"}


def test_a_pull_reports_progress_and_a_delete_frees_the_file(server, client):
    *steps, last = client.pull(CHECKPOINT, stream=True)
    assert last.status == "success" and steps[-1].completed == steps[-1].total > 0
    assert [name for name in names(client) if "a-GGUF" in name] == ["org/a-GGUF:Q4_0"]
    client.delete(CHECKPOINT)
    assert "a-GGUF" not in str(names(client)) and not [*server.home.glob("hub/**/*.gguf")]


def test_any_key_pulls_a_model_that_is_there_and_changes_nothing_else(server, client):
    guest = client_of(server, "guest")
    assert guest.pull("llama3.2:latest").status == client.pull("small:latest").status == "success"
    assert status_of(guest.pull, CHECKPOINT)[0] == status_of(guest.delete, "small")[0] == 403
    assert status_of(guest.copy, "small", "mine")[0] == 403
    status, error = status_of(client.pull, "mistral:7b")
    assert status == 404 and "registry is not read" in error


def test_a_created_model_has_its_settings_and_a_copy_outlives_it(client):
    def asked(model):
        return json.loads(client.generate(model, "[describe]").response)

    for temperature in (0.9, 0.25):
        parameters = {"temperature": temperature, "stop": ["\0"], "num_ctx": 4096}
        client.create("mario:latest", from_="small", system="Be Mario.", parameters=parameters)
        assert asked("mario")["sampling"]["temperature"] == temperature
    client.copy("mario", "luigi:7b")
    client.delete("mario")
    assert "mario" not in names(client)
    request = asked("luigi:7b")
    assert "system\nBe Mario." in request["prompt_text"] and "\0" in request["stop"]
    shown = client.show("luigi:7b")
    assert 'SYSTEM """Be Mario."""' in shown.modelfile and "temperature 0.25" in shown.parameters


def test_what_a_created_model_lacks_is_said(client, server):
    # A stream that is left half read can deadlock httpx when it is collected.
    steps = list(client.create("plain", from_="small", template="{{ .Prompt }}", stream=True))
    assert "Go template" in next(each.status for each in steps if "warning" in each.status)
    assert "top_p" in status_of(client.create, "bad", from_="small", parameters={"top_p": 7})[1]
    assert status_of(client.create, "bad", from_=str(server.home.parent / "outside.gguf"))[0] == 400
    assert status_of(client.copy, "absent", "bad")[0] == 404
    assert "bad" not in names(client)


def test_keep_alive_decides_when_a_model_is_unloaded(server, client):
    def minutes_left():
        times = {each.model: each.expires_at for each in client.ps().models}
        return "small" in times and (times["small"] - datetime.now(UTC)).total_seconds() / 60

    client.generate("small", "Hi", keep_alive="1h30m")
    assert 80 < minutes_left() <= 90
    client_of(server, "guest").generate("small", "Hi", keep_alive=0)
    assert minutes_left() > 80
    client.generate("small", keep_alive=-1)
    assert minutes_left() > 1e6
    assert client.generate("small", "<<Bye.>>", keep_alive=0).response == "Bye."
    wait_until(lambda: minutes_left() is False)
    assert "keep_alive" in status_of(client.generate, "small", "Hi", keep_alive="soon")[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on PATH")
def test_ollamas_own_program_does_its_everyday_work(tmp_path, small_model):
    def run(*words):
        variables = {"PATH": os.environ["PATH"], "HOME": tmp_path, "OLLAMA_HOST": server.url}
        done = subprocess.run(
            ["ollama", *words],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    modelfile = tmp_path / "Modelfile"
    modelfile.write_text('FROM small\nSYSTEM """Be Mario."""\nPARAMETER temperature 0\n')
    with serve_model(tmp_path / "home", small_model) as server:
        run("pull", "small")
        run("create", "mario", "-f", modelfile)
        run("cp", "mario", "luigi")
        assert "Paris" in run("run", "luigi", "What is the capital of France?", "--keepalive", "9m")
        assert "8 minutes from now" in run("ps")
        assert all(each in run("show", "luigi") for each in ("Be Mario.", "Q4_0", "tools"))
        run("stop", "luigi")
        assert "luigi" not in run("ps")
        modelfile.write_text(f"FROM {small_model}\nPARAMETER temperature 0\n")
        run("create", "mario", "-f", modelfile)
        assert "Paris" in run("run", "mario", "What is the capital of France?")
        run("rm", "mario")
        assert not [*server.home.glob("models/uploads/*")]
        assert [line.split()[0] for line in run("list").splitlines()[1:]] == ["small", "luigi"]
