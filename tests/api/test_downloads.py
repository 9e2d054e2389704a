import json
import subprocess
import sys
import threading
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.catalog.mock_hub import MockHub
from tests.support.server import PUPPET_ENGINE, Server, serve_model, wait_until, write_recipe
from tests.support.tiny_models import tiny_model

FILE = "m-Q4_0.gguf"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Larger than two of the Hub client's chunks, so that half of it reaches the disk."""
    path = tiny_model("llama").write(tmp_path_factory.mktemp("model") / FILE)
    path.write_bytes(path.read_bytes() + bytes(24 << 20))
    return path


@pytest.fixture(scope="module")
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(running_hub):
    running_hub.fault, running_hub.resume = "stall", threading.Event()
    yield running_hub
    running_hub.resume.set()


@pytest.fixture
def checkpoint(hub, model, request):
    repo = f"org/m{len(hub.repos)}-GGUF"
    hub.repos[repo] = {FILE: model.read_bytes()}
    return f"{repo}:Q4_0"


def online(hub):
    return {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, model, running_hub):
    home = tmp_path_factory.mktemp("downloads")
    with serve_model(home, model, engine=PUPPET_ENGINE, env=online(running_hub)) as server:
        yield server


def listed(server, route, name):
    data = server.http.get(f"/v1/{route}").json()["data"]
    return next((each for each in data if each["model_name"] == name), {})


def wait_for_half(server, name):
    wait_until(lambda: listed(server, "downloads", name).get("bytes_downloaded"))


def control(server, name, action):
    return server.http.post("/v1/downloads/control", json={"model_name": name, "action": action})


def stored(server, checkpoint):
    folder = server.home / "hub" / f"models--{checkpoint.split(':')[0].replace('/', '--')}"
    return [path for path in folder.rglob("*") if not path.is_dir()]


def test_a_pull_outlives_its_client_and_shows_in_the_listings(server, hub, checkpoint):
    body = {"model_name": "left", "checkpoint": checkpoint}
    with server.http.stream("POST", "/v1/pull", json=body | {"stream": True}):
        wait_for_half(server, "left")
    card = listed(server, "recipes", "left")
    assert (card["downloaded"], card["download"]["status"]) == (False, "downloading")
    assert 0 < server.http.get("/v1/stats").json()["downloads"][0]["percent"] < 100
    before = len(hub.downloads)
    assert server.http.post("/v1/pull", json=body | {"wait": False}).status_code == 200

    hub.resume.set()

    wait_until(lambda: not listed(server, "downloads", "left"))
    assert listed(server, "recipes", "left")["downloaded"]
    assert len(hub.downloads) == before


def test_a_cancelled_pull_tells_its_client_and_leaves_nothing(server, checkpoint):
    body = {"model_name": "dropped", "checkpoint": checkpoint, "stream": True}
    with server.http.stream("POST", "/v1/pull", json=body) as response:
        wait_for_half(server, "dropped")
        assert control(server, "dropped", "cancel").status_code == 200
        last = [line for line in response.iter_lines() if line.startswith("data: ")][-1]
    assert json.loads(last.removeprefix("data: "))["code"] == "download_cancelled"
    assert (stored(server, checkpoint), listed(server, "recipes", "dropped")) == ([], {})
    assert control(server, "dropped", "cancel").status_code == 404


@pytest.mark.parametrize("then", ["pull", "cancel", "delete"])
def test_a_paused_pull_is_listed_until_it_is_finished_or_removed(server, hub, checkpoint, then):
    recipe = server.home / f"recipes/{then}.json"
    recipe.write_text(json.dumps({"checkpoint": checkpoint}))
    server.http.post("/v1/pull", json={"model_name": then, "wait": False})
    wait_for_half(server, then)
    assert (
        server.http.post("/v1/completions", json={"model": then, "prompt": "a"}).status_code == 503
    )
    control(server, then, "pause")
    paused = listed(server, "downloads", then)
    assert paused["status"] == "incomplete"
    assert paused["bytes_downloaded"] == sum(f.stat().st_size for f in stored(server, checkpoint))
    hub.resume.set()

    if then == "cancel":
        control(server, then, "cancel")
    else:
        server.http.post(f"/v1/{then}", json={"model_name": then}).raise_for_status()

    assert not listed(server, "downloads", then)
    assert bool(stored(server, checkpoint)) == (then == "pull")
    assert recipe.exists() == (then != "delete")


def test_a_failure_is_listed_for_a_client_that_did_not_wait(server):
    name = "org/absent:Q4_0"
    server.http.post("/v1/pull", json={"model_name": name, "wait": False})
    assert "HTTP 404" in wait_until(lambda: listed(server, "downloads", name)["error"])
    control(server, name, "cancel")
    assert not listed(server, "downloads", name)


@pytest.mark.parametrize("route", ["downloads/control", "delete", "unload"])
def test_the_server_starts_without_a_model_whose_download_is_called_off(
    tmp_path, hub, checkpoint, route
):
    write_recipe(tmp_path / "recipes", "first", checkpoint)
    server = Server(tmp_path, "first", engine=PUPPET_ENGINE, env=online(hub)).start(ready=False)
    try:
        wait_for_half(server, "first")
        body = {"model_name": "first", "action": "cancel"}
        server.http.post(f"/v1/{route}", json=body).raise_for_status()
        server.wait_for_log("Ready: ")
        assert route == "unload" or stored(server, checkpoint) == []
    finally:
        server.stop()


def command(server, *words, **variables):
    variables = server.env | {"FOREDRAFT_PORT": server.url.rpartition(":")[2], **variables}
    program = [sys.executable, "-m", "foredraft.cli.main", *words]
    return subprocess.Popen(program, env=variables, text=True, stdout=PIPE, stderr=PIPE)


def test_the_commands_pull_is_the_servers_and_outlives_it(server, hub, checkpoint):
    with command(server, "pull", checkpoint) as first:
        wait_until(lambda: listed(server, "downloads", checkpoint).get("percent"))
        first.kill()
    before = len(hub.downloads)
    with command(server, "pull", checkpoint) as second:
        assert "Downloading m-Q4_0.gguf" in second.stderr.readline()
        hub.resume.set()
        path = Path(second.communicate()[0].strip())
    assert (second.returncode, len(hub.downloads)) == (0, before)
    assert path in stored(server, checkpoint)
    assert listed(server, "recipes", checkpoint)["origin"] == "discovered"


def test_the_command_downloads_by_itself_into_other_folders(server, hub, checkpoint, tmp_path):
    hub.resume.set()
    with command(server, "pull", checkpoint, HF_HUB_CACHE=str(tmp_path)) as pull:
        output, errors = pull.communicate()
    assert Path(output.strip()).is_relative_to(tmp_path) and "downloads by itself" in errors
    assert stored(server, checkpoint) == []
