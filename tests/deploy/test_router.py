"""The real vllm-router, started as its image starts it, before two real replicas."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import httpx
import pytest

from foredraft.bench.client import Server
from foredraft.cli.agents.endpoints import endpoint_of
from tests.support.server import PATIENCE, serve_model, stream_events, wait_until

pytestmark = pytest.mark.skipif(not find_spec("vllm_router"), reason="vllm-router is missing")

ROUTER = Path(__file__).resolve().parents[2] / "deploy" / "router"
KEY, OTHER_KEY = "the-key", "another-key"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, small_model):
    homes = [tmp_path_factory.mktemp("replica") for _ in range(2)]
    flags, options = ("--api-key", OTHER_KEY, "--admin-key", KEY), {"ctx_size": 4096}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                serve_model(home, small_model, *flags, api_key=KEY, options=options)
            )
            for home in homes
        ]


@pytest.fixture(scope="module")
def router(replicas):
    port, metrics_port = free_ports(2)
    command = [sys.executable, ROUTER / "start.py", "--host=127.0.0.1", f"--port={port}"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
    command += ["--worker-urls", *(replica.url for replica in replicas)]
    environment = {"FOREDRAFT_API_KEY": KEY, "HF_HUB_OFFLINE": "1"}

    def healthy():
        assert process.poll() is None, "The router exited"
        with socket.socket() as knock:
            if knock.connect_ex(("127.0.0.1", port)):
                return False
        probe = [sys.executable, ROUTER / "probe.py", str(port)]
        return subprocess.run(probe, env=environment).returncode == 0

    url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {KEY}"}
    with (
        subprocess.Popen(command, env=environment) as process,
        httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False) as http,
    ):
        try:
            wait_until(healthy, "the router")
            yield http
        finally:
            process.kill()


def request_body(path, messages, **fields):
    if path == RESPONSES:
        return {"model": "small", "input": messages, "max_output_tokens": 2, **fields}
    return {"model": "small", "messages": messages, "max_tokens": 2, **fields}


def answered_by(replica):
    return replica.http.get("/v1/stats").json()["models"][0]["totals"]["requests"]


class Conversation:
    def __init__(self, router, replicas, topic, path=CHAT):
        self._router, self._replicas, self._path = router, replicas, path
        self.messages = [{"role": "system", "content": f"{topic} is the topic. " * 12}]
        self.served_by, self.prompts = [], []

    def turn(self):
        """Notes which replica answered, and how much of the prompt it had cached."""
        self.messages.append({"role": "user", "content": "Say more."})
        running = [each for each in self._replicas if each.process.poll() is None]
        before = [answered_by(each) for each in running]
        reply = self._router.post(self._path, json=request_body(self._path, self.messages))
        timings = reply.raise_for_status().json()["timings"]
        self.prompts.append((timings["cache_n"], timings["cache_n"] + timings["prompt_n"]))
        self.messages.append({"role": "assistant", "content": "There is more."})
        (replica,) = [r for r, count in zip(running, before, strict=True) if answered_by(r) > count]
        self.served_by.append(replica)


@contextmanager
def busy_replica(router, replicas, conversation):
    """Loads the conversation's replica, so that balancing alone would pick the other one."""
    story = [*conversation.messages, {"role": "user", "content": "Tell a story."}]
    body = request_body(CHAT, story, max_tokens=1500, ignore_eos=True, stream=True)
    gauge = "foredraft_num_requests_running"
    with router.stream("POST", CHAT, json=body) as stream:
        stream.raise_for_status()
        yield wait_until(lambda: next((each for each in replicas if each.metric(gauge)), None))
    wait_until(lambda: not any(each.metric(gauge) for each in replicas), "the stream to end")


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_conversation_stays_with_its_cache_even_on_the_busier_replica(router, replicas, path):
    first, second = (Conversation(router, replicas, f"{n} {path}", path) for n in ("Tea", "Rain"))
    first.turn()
    with busy_replica(router, replicas, first) as busy:
        second.turn()
        first.turn()
        second.turn()
    first.turn()
    second.turn()

    (idle,) = set(replicas) - {busy}
    assert (first.served_by, second.served_by) == ([busy] * 3, [idle] * 3)
    for conversation in (first, second):
        for (_, earlier), (cached, _) in pairwise(conversation.prompts):
            assert cached >= earlier


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_each_dialect_streams_through_the_router(router, path):
    body = request_body(path, [{"role": "user", "content": "Hello"}], stream=True)
    with router.stream("POST", path, json=body) as stream:
        *_, last = stream_events(stream.raise_for_status())
    ends = ("message_stop", "response.completed", "response.incomplete")
    assert last.get("type") in ends or last["choices"][0]["finish_reason"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/v1/unload"])
@pytest.mark.parametrize("key", [None, "wrong", OTHER_KEY])
def test_the_router_lends_its_key_to_no_other_caller(router, path, key):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body = request_body(path, [{"role": "user", "content": "Hello"}])
    reply = httpx.post(router.base_url.join(path), json=body, headers=headers, trust_env=False)
    assert reply.status_code == 401


def test_launch_learns_the_model_through_the_router(router):
    endpoint = endpoint_of(Server.at(str(router.base_url), KEY), None, load=True)
    assert (endpoint.model, endpoint.context_size) == ("small", 4096)


def test_service_goes_on_when_the_replica_of_a_conversation_stops(router, replicas):
    conversation = Conversation(router, replicas, "Snow")
    conversation.turn()
    (stopped,) = conversation.served_by
    stopped.stop()
    conversation.turn()
    conversation.turn()

    (other,) = set(replicas) - {stopped}
    assert conversation.served_by == [stopped, other, other]
    assert conversation.prompts[2][0] >= conversation.prompts[1][1]
