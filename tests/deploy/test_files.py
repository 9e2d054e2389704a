"""The deployment files against the code that they must agree with."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from starlette.responses import Response
from starlette.testclient import TestClient

from foredraft.api.http.call import CallMiddleware
from foredraft.api.http.guard import GuardMiddleware
from foredraft.api.metrics import Metrics
from foredraft.api.settings import ServerSettings
from foredraft.workers.pool import ModelPool
from foredraft.workers.settings import PoolSettings
from tests.support.server import PUPPET_ENGINE, serve_model

ROOT = Path(__file__).resolve().parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_images_pin_the_versions_that_are_tested():
    llama = re.search(r"ARG LLAMA_CPP_PYTHON=(\S+)", DOCKERFILE)[1]
    router = re.search(r"vllm-router==\S+", (ROOT / "deploy/router/Dockerfile").read_text())[0]
    assert f"llama-cpp-python=={llama}" in PROJECT["project"]["dependencies"]
    tested = PROJECT["project"]["optional-dependencies"]["test"]
    assert router in [requirement.partition(";")[0] for requirement in tested]


def test_the_image_gets_every_file_that_the_wheel_is_built_from():
    wheel = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = [*wheel["packages"], *wheel["force-include"], PROJECT["project"]["readme"]]
    copied = {
        source
        for line in re.findall(r"^COPY (\w.*)", DOCKERFILE, re.M)
        for source in line.split()[:-1]
    }
    admitted = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert {Path(path).parts[0] for path in needed} <= copied == admitted


def test_the_health_check_needs_no_key_and_fails_once_the_server_is_gone(tmp_path, small_model):
    _, *arguments = json.loads(re.search(r"HEALTHCHECK.*\n\s*CMD (\[.*)", DOCKERFILE)[1])
    with serve_model(tmp_path, small_model, engine=PUPPET_ENGINE, api_key="k") as server:
        check = {"args": [sys.executable, *arguments], "capture_output": True}
        check["env"] = {"FOREDRAFT_PORT": str(urlsplit(server.url).port)}
        assert subprocess.run(**check).returncode == 0
    assert subprocess.run(**check).returncode == 1


def compose_replicas():
    services = yaml.safe_load((ROOT / "deploy/router/compose.yaml").read_text())["services"]
    urls = services.pop("router")["command"][1:]
    assert [urlsplit(url).hostname for url in urls] == list(services)
    return urls, services["replica-1"]["environment"]["FOREDRAFT_ALLOWED_HOSTS"]


def kubernetes_replicas():
    kinds = {
        document["kind"]: document
        for file in (ROOT / "deploy/kubernetes").glob("r*.yaml")
        for document in yaml.safe_load_all(file.read_text())
    }
    name, spec = kinds["StatefulSet"]["metadata"]["name"], kinds["StatefulSet"]["spec"]
    urls = kinds["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"][1:]
    pods = [f"{name}-{number}.{spec['serviceName']}" for number in range(spec["replicas"])]
    assert [urlsplit(url).hostname for url in urls] == pods
    variables = {
        e["name"]: e.get("value") for e in spec["template"]["spec"]["containers"][0]["env"]
    }
    return urls, variables["FOREDRAFT_ALLOWED_HOSTS"]


@pytest.mark.parametrize("replicas", [compose_replicas, kubernetes_replicas])
def test_each_replica_admits_the_name_that_the_router_calls_it_by(replicas):
    urls, allowed = replicas()
    settings = ServerSettings(host="0.0.0.0", api_key="k", allowed_hosts=allowed)
    # The application is called in this process; no name is resolved.
    pool = ModelPool(None, PoolSettings())
    guarded = GuardMiddleware(Response(), settings)
    client = TestClient(CallMiddleware(guarded, pool, Metrics(pool, settings)))
    for url in urls:
        assert client.get(f"{url}/v1/models", headers={"x-api-key": "k"}).status_code == 200
