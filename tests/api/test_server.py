import json
import signal
import socket

import httpx
import openai
import psutil
import pytest

from foredraft.api.server import _listen
from foredraft.api.settings import ServerSettings
from foredraft.contracts.errors import SettingsError
from tests.api.asking import CHAT, refusal, saying
from tests.support.server import (
    PATIENCE,
    PUPPET_ENGINE,
    Server,
    serve_model,
    stream_events,
    wait_until,
    write_recipe,
)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_server_answers_through_a_load_a_crash_and_a_drain(tmp_path, small_model):
    flags = ("--heartbeat-interval", "0.1", "--metrics-prefix", "vllm:", "--open-metrics")
    gated = {"sections": {"labels": ["gate"]}, "engine": PUPPET_ENGINE, "api_key": "key"}
    server = serve_model(tmp_path, small_model, *flags, **gated).start(ready=False)
    try:
        check_a_stream_beats_until_the_model_has_loaded(server)
        check_a_crash_fails_its_stream_and_the_model_comes_back(server)
        check_sigterm_lets_a_stream_finish_and_refuses_new_work(server)
    finally:
        server.stop()


def check_a_stream_beats_until_the_model_has_loaded(server):
    assert server.http.get("/live").status_code == 200
    assert server.http.get("/health").status_code == 503
    too_long = server.http.post(CHAT, json=saying("word " * 2000, stream=True))
    assert refusal(too_long)["code"] == "context_length_exceeded"
    with server.http.stream("POST", CHAT, json=saying("<<late>>", stream=True)) as response:
        lines = response.iter_lines()
        assert ": keep-alive" in lines
        assert server.metric("vllm:num_requests_waiting", model_name="small") == 1
        (server.home / "gate").touch()
        assert '"content":"late"' in "".join(lines)
    wait_until(lambda: server.http.get("/health").status_code == 200)
    assert httpx.get(f"{server.url}/metrics", trust_env=False).status_code == 200


def check_a_crash_fails_its_stream_and_the_model_comes_back(server):
    (server.home / "gate").unlink()
    request = saying("[slow] [endless]", model="small", stream=True)
    with server.openai() as client:
        stream = client.chat.completions.create(**request)
        server.model_processes()[0].kill()
        with pytest.raises(openai.APIError, match=r"SIGKILL.*out of memory"):
            list(stream)
    assert server.http.get("/health").json() == {"status": "restarting"}
    (server.home / "gate").touch()
    # Otherwise its next turn's prompt could still be in hand at the drain, and be counted.
    assert server.http.post(CHAT, json=saying("hi", cache_prompt=False)).status_code == 200
    assert server.metric("vllm:model_restarts_total") == 1
    assert server.metric("vllm:request_failures_by_code_total", code="model_failed") == 1
    assert server.metric("vllm:request_success_total", finished_reason="stop") == 2


def check_sigterm_lets_a_stream_finish_and_refuses_new_work(server):
    (model,) = server.model_processes()
    request = saying("[slow] [endless]", stream=True, max_tokens=10)
    with server.http.stream("POST", CHAT, json=request) as response:
        model.suspend()
        server.process.terminate()
        server.wait_for_log("Draining 1 ")
        assert server.http.get("/health").json() == {"status": "draining"}
        assert refusal(server.http.post(CHAT, json=request), 503)["code"] == "overloaded"
        model.resume()
        assert list(stream_events(response))[-1]["timings"]["predicted_n"] == 10
    assert server.process.wait(PATIENCE) == 0
    assert gone(model)


def test_stalled_clients_are_dropped_and_a_hung_model_dies_with_the_server(tmp_path, small_model):
    with serve_model(
        tmp_path, small_model, "--client-timeout", "1", engine=PUPPET_ENGINE
    ) as server:
        address = ("127.0.0.1", httpx.URL(server.url).port)
        body = json.dumps(saying("[endless]", stream=True, logprobs=True, top_logprobs=20)).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(address) as deaf, socket.create_connection(address) as mute:
            deaf.sendall(head.encode() + body)
            mute.sendall(head.encode() + body[:5])
            assert server.http.post(CHAT, json=saying("hi")).status_code == 200
            server.wait_for_log("outcome=cancelled")
            assert b" 408 " in mute.recv(100)

        (model,) = server.model_processes()
        with server.http.stream("POST", CHAT, json=saying("[hang]", stream=True)):
            server.process.send_signal(signal.SIGKILL)
            wait_until(lambda: gone(model), "the model's process to end")


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(tmp_path, small_model):
    with (
        serve_model(
            tmp_path, small_model, "--drain-timeout", "0.1", engine=PUPPET_ENGINE
        ) as server,
        server.http.stream("POST", CHAT, json=saying("[slow] [endless]", stream=True)) as response,
    ):
        server.process.send_signal(signal.SIGINT)
        assert "shut down" in list(stream_events(response))[-1]["error"]["message"]
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    "route", ["/v1/unload", pytest.param("/v1/delete", marks=pytest.mark.slow)]
)
def test_the_server_outlives_the_served_model_that_goes_during_its_first_load(
    tmp_path, small_model, route
):
    write_recipe(tmp_path / "recipes", "other", small_model)
    gated = {"sections": {"labels": ["gate"]}, "engine": PUPPET_ENGINE}
    server = serve_model(tmp_path, small_model, "other", **gated).start(ready=False)
    try:
        wait_until(server.model_processes)
        assert server.http.post(route, json={"model_name": "small"}).status_code == 200
        server.wait_for_log("Ready: ")
        assert server.http.post(CHAT, json=saying("hi", model="other")).status_code == 200
        assert len(server.model_processes()) == 1
    finally:
        server.stop()


def test_a_truncated_model_stops_the_start_with_its_cause(tmp_path, small_model):
    cut = tmp_path / "cut.gguf"
    with small_model.open("rb") as whole:
        cut.write_bytes(whole.read(4_000_000))
    server = Server(tmp_path, cut).launch()
    assert server.process.wait(PATIENCE) == 1
    assert "cut.gguf is truncated" in server.log
    assert "Traceback" not in server.log


def test_an_address_beyond_loopback_needs_a_key():
    with pytest.raises(SettingsError, match="needs an API key"):
        _listen(ServerSettings(host="0.0.0.0", api_key=()))


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SettingsError, match=f"Port {port} is in use"):
            _listen(ServerSettings(host="127.0.0.1", port=port))
