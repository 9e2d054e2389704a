"""The commands run, ps, stop and rm, against a real server."""

import io
import json
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.server import PUPPET_ENGINE, serve_model, write_recipe


@pytest.fixture(scope="module")
def started(tmp_path_factory, small_model):
    home = tmp_path_factory.mktemp("home")
    with serve_model(home, small_model, engine=PUPPET_ENGINE, api_key="secret") as server:
        yield server


@pytest.fixture
def server(run, started, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_HOME", str(started.home))
    monkeypatch.setenv("FOREDRAFT_PORT", str(urlsplit(started.url).port))
    monkeypatch.setenv("FOREDRAFT_API_KEY", "secret")
    return started


class Keyboard(io.StringIO):
    def isatty(self):
        return True


def test_run_answers_once_on_stdout(run, server, monkeypatch):
    assert run("run", "small", "<<Two", "words.>>")[:2] == (0, "Two words.\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("<<Café>>".encode())))
    assert run("run", "small")[:2] == (0, "Café\n")


def test_a_chat_keeps_its_history_until_cleared_and_outlives_an_error(run, server, monkeypatch):
    lines = ["<<One>>", "[refuse]", "<<Two>>", "/clear", "<<Two>>"]
    monkeypatch.setattr("sys.stdin", Keyboard("\n".join(lines)))
    status, output, errors = run("run", "small")
    assert (status, output.count(">>> "), errors.count("error: ")) == (0, 6, 1)
    recent = server.http.get("/v1/stats").json()["recent"]
    first, second, cleared = [
        each["timings"]["prompt_n"] for each in recent if each["outcome"] == "stop"
    ][-3:]
    assert second > first == cleared


def test_a_chats_commands_change_its_requests(run, server, monkeypatch):
    lines = ["/help", "/set temperature hot", "/set parameter temperature 0.25", "/set stop END"]
    lines += ["/think off", "/sett", '"""two', 'lines [describe]"""', "/bye", "<<Never>>"]
    monkeypatch.setattr("sys.stdin", Keyboard("\n".join(lines)))
    status, output, errors = run("run", "small")
    request = json.loads(output[output.index("{") : output.rindex("}") + 1])
    assert (status, request["sampling"]["temperature"], request["stop"]) == (0, 0.25, ["END"])
    assert (errors.count("error: "), errors.count(" tokens/s; ")) == (2, 1)
    assert "/clear" in errors


def test_ps_lists_a_model_until_it_is_stopped(run, server):
    run("run", "small", "<<Hi>>")
    assert run("ps")[1].splitlines()[1].split()[:2] == ["small", "ready"]
    assert run("stop", "small")[:2] == (0, "Unloaded small.\n")
    assert len(run("ps")[1].splitlines()) == 1
    assert "does not exist" in run("stop", "smal")[2]


def test_the_commands_take_their_key_from_the_servers_key_file(run, server, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("secret ops\nanother\n")
    monkeypatch.delenv("FOREDRAFT_API_KEY")
    monkeypatch.setenv("FOREDRAFT_API_KEY_FILE", str(tmp_path / "keys"))
    assert run("stop", "small")[0] == 0


def test_rm_unloads_the_model_and_keeps_the_users_file(run, server, small_model):
    recipe = write_recipe(server.home / "recipes", "extra", small_model)
    run("run", "extra", "<<Hi>>")
    assert "Would delete" in run("rm", "extra", "--dry-run")[1]
    assert "extra" in run("ps")[1]

    status, output, _ = run("rm", "extra")

    assert (status, recipe.exists(), small_model.exists()) == (0, False, True)
    assert f"{small_model} stays" in output
    assert "extra" not in run("ps")[1]


def test_ps_says_where_it_found_no_server(run):
    status, _, errors = run("ps")
    assert status == 1
    assert "No server is running at http://127.0.0.1" in errors


def test_run_starts_a_server_for_a_real_model_and_stops_it(run, tmp_path, small_model):
    recipe = write_recipe(tmp_path, "own", small_model)
    before = set(psutil.Process().children())
    flags = ("--temp", "0", "-n", "7")
    status, output, errors = run("run", recipe, *flags, "What is the capital of France?")
    assert (status, "Paris" in output, "\n7 tokens at" in errors) == (0, True, True)
    assert set(psutil.Process().children()) <= before
