"""A real Prometheus scrapes the real server, with the configuration that is shipped."""

import contextlib
import json
import math
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.server import serve_model, wait_until

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana" / "dashboards" / "foredraft.json").read_text())
# What Grafana would put in.
VARIABLES = {"${prefix}": "foredraft_", "$model": ".*", "$__rate_interval": "1h", "$__range": "1h"}
QUERIES = {
    f"{panel['type']} {panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
ACCEPTED = "foredraft_spec_decode_num_accepted_tokens_total"

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus and promtool are not on PATH",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    # A fixed schedule drafts whatever this machine's timings are.
    drafting = {"speculative_config": {"schedule": "fixed", "draft_max": 6}}
    home = tmp_path_factory.mktemp("scraped")
    with serve_model(home, small_model, api_key="secret", sections=drafting) as server:
        yield server


@contextlib.contextmanager
def running_prometheus(folder, server):
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    [job] = config["scrape_configs"]
    job["authorization"]["credentials_file"] = str(folder / "key")
    job["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    (folder / "key").write_text(server.api_key)
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    shutil.copy(DEPLOY / "prometheus" / "alerts.yml", folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        "prometheus",
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
    ]
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client,
    ):

        def ready():
            assert process.poll() is None, "Prometheus exited"
            with contextlib.suppress(httpx.TransportError):
                return client.get("/-/ready").is_success

        try:
            wait_until(ready, "Prometheus")
            yield client
        finally:
            process.kill()


def values(prometheus, query):
    for name, value in VARIABLES.items():
        query = query.replace(name, value)
    answer = prometheus.post("/api/v1/query", data={"query": query}).json()
    assert answer["status"] == "success", answer
    return [float(sample["value"][1]) for sample in answer["data"]["result"]]


def ask_for_a_repeat(server, number):
    prompt = f"Line {number}: the quick brown fox jumps over the lazy dog.\n" * 3
    body = {"prompt": prompt, "max_tokens": 16, "temperature": 0}
    server.http.post("/v1/completions", json=body).raise_for_status()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, server):
    """It has watched two bursts, each of more requests than run at once."""
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), server) as prometheus:
        wait_until(lambda: values(prometheus, "foredraft_model_ready") == [1], "the first scrape")
        for _ in range(2):
            with ThreadPoolExecutor(6) as clients:
                list(clients.map(ask_for_a_repeat, [server] * 6, range(6)))
            wait_until(lambda: sum(values(prometheus, ACCEPTED)) == server.metric(ACCEPTED))
        yield prometheus


@pytest.mark.parametrize("name", QUERIES)
def test_every_dashboard_query_returns_data(prometheus, name):
    found = values(prometheus, QUERIES[name])
    assert any(math.isfinite(value) for value in found), found


def test_the_dashboard_finds_its_models(prometheus):
    [variable] = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    metric, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    assert values(prometheus, f'{metric}{{{label}="small"}}') == [1]


def test_the_alerts_are_evaluated_on_series_that_exist(prometheus):
    def rules():
        return prometheus.get("/api/v1/rules").json()["data"]["groups"][0]["rules"]

    wait_until(lambda: all(rule["health"] != "unknown" for rule in rules()))
    for rule in rules():
        assert rule["health"] == "ok"
        assert rule["state"] != "firing"
        for metric in re.findall(r"foredraft_\w+", rule["query"]):
            assert values(prometheus, metric), metric


def test_promtool_passes_the_metrics(prometheus, server):
    text = server.http.get("/metrics").text
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_counters_survive_a_reload(prometheus, server):
    accepted = server.metric(ACCEPTED)
    server.http.post("/v1/unload").raise_for_status()
    wait_until(lambda: values(prometheus, "foredraft_model_ready") == [0])
    ask_for_a_repeat(server, 0)
    wait_until(lambda: sum(values(prometheus, ACCEPTED)) > accepted > 0)
    assert set(values(prometheus, f"resets({ACCEPTED}[1h])")) == {0}


def test_requests_cannot_add_labels(prometheus, server):
    def series():
        lines = server.http.get("/metrics").text.splitlines()
        return {line.rpartition(" ")[0] for line in lines if not line.startswith("#")}

    def ask_for(name):
        for route in ("completions", "load", "unload", "pull", name):
            body = {"model": name, "model_name": name, "prompt": "x"}
            assert server.http.post(f"/v1/{route}", json=body).status_code == 404

    ask_for("first")
    before = series()
    ask_for("made-up")
    assert series() == before
