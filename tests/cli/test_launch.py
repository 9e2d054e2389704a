"""`foredraft launch` with stand-ins for the agents. tests/agents runs the real ones."""

import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from foredraft.cli.agents import AGENTS
from foredraft.cli.agents.process import as_script
from foredraft.cli.agents.settings import Endpoint
from foredraft.cli.main import main
from tests.support.server import PATIENCE, PUPPET_ENGINE, serve_model, wait_until, write_recipe

STAND_IN = """
import json, os, pathlib, signal, sys, time
files = {word: open(word).read() for word in sys.argv[1:] if word.endswith(".json")}
seen = {"arguments": sys.argv[1:], "environment": dict(os.environ), "files": files}
signal.signal(signal.SIGINT, lambda *_: pathlib.Path("interrupted").touch())
pathlib.Path("partial").write_text(json.dumps(seen))
os.rename("partial", "seen")
if "--stay" in sys.argv:
    time.sleep(600)
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Nothing listens at FOREDRAFT_PORT, and each agent notes what it was given."""
    for name in [name for name in os.environ if name.startswith("FOREDRAFT_")]:
        monkeypatch.delenv(name)
    (tmp_path / "bin").mkdir()
    for name in AGENTS:
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable}\n{STAND_IN}")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}")
    monkeypatch.setenv("FOREDRAFT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FOREDRAFT_PORT", str(unused.getsockname()[1]))
        yield


@pytest.fixture
def launch(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["foredraft", "launch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    home = tmp_path_factory.mktemp("server")
    write_recipe(home / "recipes", "other", small_model, options={"ctx_size": 512})
    with serve_model(home, small_model, engine=PUPPET_ENGINE, api_key="s3cret") as running:
        yield running


def seen(folder):
    return json.loads((folder / "seen").read_text())


@pytest.mark.parametrize("agent", AGENTS)
def test_a_running_server_is_used_and_left_running(agent, launch, server, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_PORT", str(urlsplit(server.url).port))
    status, _, errors = launch(agent, "--api-key", "s3cret", "--", "--print", "two words")

    given = seen(tmp_path)
    assert status == 7
    assert given["arguments"][-2:] == ["--print", "two words"]
    for setting in (server.url, "small", "1024", "3600", "s3cret"):
        assert setting in json.dumps(given)
    assert "s3cret" not in " ".join(given["arguments"])
    assert not any(map(os.path.exists, given["files"]))
    assert "has a context of 1024 tokens" in errors
    assert server.http.get("/health").is_success


def test_another_model_is_loaded_to_learn_its_context_size(launch, server, tmp_path):
    launch("claude", "--url", f"{server.url}/v1", "--api-key", "s3cret", "--model", "other")
    card = server.http.get("/v1/models/other").json()
    environment = seen(tmp_path)["environment"]
    assert (card["state"], environment["ANTHROPIC_MODEL"]) == ("ready", "other")
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "512"


def test_the_users_proxy_is_bypassed_for_loopback(launch, server, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "intranet")
    launch("codex", "--url", server.url, "--api-key", "s3cret")
    assert seen(tmp_path)["environment"]["NO_PROXY"] == "intranet,127.0.0.1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "API key"), (["--api-key", "s3cret", "--model", "smal"], 'Did you mean "small"')],
)
def test_the_servers_refusal_is_shown_and_no_agent_starts(
    arguments, cause, launch, server, tmp_path
):
    status, _, errors = launch("aider", "--url", server.url, *arguments)
    assert status == 1
    assert cause in errors
    assert not (tmp_path / "seen").exists()


def test_a_url_where_nothing_answers_is_an_error(launch):
    status, _, errors = launch("aider", "--url", f"127.0.0.1:{os.environ['FOREDRAFT_PORT']}")
    assert (status, "refused" in errors) == (1, True)


def test_a_missing_agent_gets_its_install_command(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, errors = launch("codex")
    assert (status, "npm install -g @openai/codex" in errors) == (1, True)


def test_an_unknown_agent_gets_the_known_ones(launch):
    status, _, errors = launch("vim")
    assert (status, "claude, codex, opencode, aider" in errors) == (2, True)


def test_print_needs_no_server_and_reads_the_context_from_the_model(launch, small_model, tmp_path):
    status, script, errors = launch("claude", "--print", "--model", small_model)
    assert status == 0
    assert "export CLAUDE_CODE_MAX_CONTEXT_TOKENS=8192\n" in script
    assert f"127.0.0.1:{os.environ['FOREDRAFT_PORT']}" in script
    assert f"foredraft serve {small_model}" in errors
    assert not (tmp_path / "seen").exists()


@pytest.mark.parametrize("agent", AGENTS)
def test_the_printed_script_keeps_odd_text_as_text(agent, tmp_path):
    odd = "it's $(touch run) `touch run` \\n 😀"
    settings = AGENTS[agent].settings(Endpoint("http://127.0.0.1:1", odd, odd, 4096))
    assert subprocess.run(["sh", "-c", as_script(agent, settings, [odd])]).returncode == 7

    given = seen(tmp_path)
    assert settings.environment.items() <= given["environment"].items()
    assert given["arguments"][-1] == odd
    assert all(json.loads(text) for text in given["files"].values())
    assert not (tmp_path / "run").exists()


def test_codex_gets_any_model_name_as_valid_toml():
    name = 'a "b" \\ 😀'
    arguments = AGENTS["codex"].settings(Endpoint("http://127.0.0.1:1", "k", name, 4096)).arguments
    assert tomllib.loads("\n".join(arguments[1::2]))["model"] == name


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_its_own_server_outlives_ctrl_c_but_not_the_launch(ending, tmp_path, small_model):
    if ending == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("Only Linux ends a process with its parent")
    recipe = write_recipe(tmp_path, "own", small_model)
    command = [sys.executable, "-m", "foredraft.cli.main", "launch", "claude", "--model", recipe]
    with subprocess.Popen([*command, "--", "--stay"], start_new_session=True) as process:
        try:
            wait_until(lambda: (tmp_path / "seen").exists() or process.poll() is not None)
            children = psutil.Process(process.pid).children()
            (server,) = [child for child in children if "serve" in child.cmdline()]
            os.killpg(process.pid, signal.SIGINT)
            wait_until((tmp_path / "interrupted").exists)
            given = seen(tmp_path)["environment"]
            assert httpx.get(f"{given['ANTHROPIC_BASE_URL']}/health", trust_env=False).is_success

            process.send_signal(ending)
            assert process.wait(PATIENCE) == (143 if ending == signal.SIGTERM else -ending)
            wait_until(lambda: has_ended(server), "the server to stop")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_takes_serves_model_flags_but_not_for_anothers_server(launch, small_model):
    status, output, errors = launch("codex", "-m", small_model, "-c", "4321", "--print")
    assert (status, "4321" in output, f"serve {small_model} -c 4321" in errors) == (0, True, True)
    assert "up to the server at --url" in launch("codex", "-c", "1", "--url", "127.0.0.1:9")[2]
