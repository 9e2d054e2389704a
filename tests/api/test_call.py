import contextlib
import json
import socket

import httpx
import pytest

from tests.api.asking import CHAT, refusal, saying
from tests.support.server import stream_events, wait_until

ENDLESS = saying("[slow] [endless]", stream=True)


def logged(server, request_id):
    def lines():
        entries = map(json.loads, server.log.split("\n")[:-1])
        return [entry for entry in entries if entry.get("request_id") == request_id]

    return wait_until(lines, "the request's line")


def running(server):
    return server.metric("foredraft_num_requests_running")


def test_a_request_is_logged_once_with_its_id_and_figures_and_no_text(puppet_server):
    response = puppet_server.http.post(CHAT, json=saying("<<confidential>>"))
    bad = puppet_server.http.post(CHAT, json=saying("hi", grammar="root ::= confidential"))
    (line,) = logged(puppet_server, response.headers["x-request-id"])
    assert line["completion_tokens"] == response.json()["usage"]["completion_tokens"]
    assert {"tokens_per_second", "acceptance_rate", "overhead_ratio"} <= line.keys()
    assert logged(puppet_server, bad.headers["x-request-id"])[0]["error"] == "invalid_request"
    assert "confidential" not in puppet_server.log


def test_what_the_engine_calls_degraded_is_logged_as_a_warning(puppet_server):
    entries = map(json.loads, puppet_server.log.split("\n")[:-1])
    assert "small: A GPU sits unused." in [e["message"] for e in entries if e["level"] == "warning"]


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_the_client_leaves(puppet_server, stream):
    body = json.dumps(ENDLESS | {"stream": stream}).encode()
    head = (
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nx-api-key: first\r\n"
        f"X-Request-Id: leaver-{stream}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(puppet_server.url).port)) as connection:
        connection.sendall(head.encode() + body)
        wait_until(lambda: running(puppet_server) == 1)
    assert logged(puppet_server, f"leaver-{stream}")[0]["outcome"] == "cancelled"
    assert running(puppet_server) == 0


def test_a_second_request_during_a_stream_leaves_both_whole(puppet_server):
    text = " ".join(map(str, range(10)))
    first = saying(f"[slow] <<{text}>>", stream=True)
    same_id = {"X-Request-Id": "twin"}
    with puppet_server.http.stream("POST", CHAT, json=first, headers=same_id) as response:
        second = puppet_server.http.post(CHAT, json=saying("<<other>>"), headers=same_id).json()
        deltas = [chunk["choices"][0]["delta"] for chunk in stream_events(response)]
    assert "".join(delta.get("content", "") for delta in deltas) == text
    assert second["choices"][0]["message"]["content"] == "other"


def test_a_full_queue_is_a_503_with_retry_after_until_it_empties(puppet_server):
    with contextlib.ExitStack() as streams:
        for _ in range(6):
            streams.enter_context(puppet_server.http.stream("POST", CHAT, json=ENDLESS))
        response = puppet_server.http.post(CHAT, json=ENDLESS)
        assert "--max-queue" in refusal(response, 503)["message"]
        assert response.headers["retry-after"] == "1"
        assert puppet_server.http.get("/health").status_code == 200
    wait_until(lambda: running(puppet_server) == 0)
    assert puppet_server.http.post(CHAT, json=saying("hi")).status_code == 200
