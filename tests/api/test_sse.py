"""Large replies leave a piece at a time."""

import asyncio
import json
from types import SimpleNamespace

from foredraft.api.http.call import Call
from foredraft.api.http.sse import EventStream, json_pieces, json_response


def run(monkeypatch, response, send):
    call = SimpleNamespace(send_body=send, client_left=False)
    monkeypatch.setattr(Call, "of", lambda _: call)
    settings = SimpleNamespace(heartbeat_interval=0.002)
    app = SimpleNamespace(state=SimpleNamespace(services=SimpleNamespace(settings=settings)))
    asyncio.run(response({"app": app}, None, send))


def test_iterators_and_ready_json_are_written_as_plain_json_would_be():
    def value(array, ready):
        return {"a": [1, {"é": array(["x\n", None])}], "b": array([]), "c": array([ready, {}])}

    written = b"".join(json_pieces(value(iter, b"[1.5]"), "data: ", "\n"))
    assert written.decode() == f"data: {json.dumps(value(list, [1.5]), separators=(',', ':'))}\n"


def test_a_large_body_is_made_as_it_is_sent_while_the_loop_serves_others(monkeypatch):
    made, sent, turns = [], [], []

    async def send(message):
        sent.append(message.get("body", b""))
        asyncio.get_running_loop().call_soon(lambda: turns.append(len(made)))

    rows = (made.append(n) or {"n": n, "text": "x" * 100} for n in range(20_000))
    run(monkeypatch, json_response({"rows": rows}), send)
    assert [row["n"] for row in json.loads(b"".join(sent))["rows"]] == made == list(range(20_000))
    assert max(later - earlier for earlier, later in zip([0, *turns], turns, strict=False)) < 2000


def test_no_heartbeat_lands_inside_an_event_that_a_slow_client_is_reading(monkeypatch):
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))
        await asyncio.sleep(0.02)

    async def events():
        for piece in json_pieces(iter(["x" * 100] * 2000), "data: ", "\n\n"):
            yield piece

    run(monkeypatch, EventStream(events()), send)
    (data,) = [line for line in b"".join(sent).splitlines() if line.startswith(b"data: ")]
    assert json.loads(data.removeprefix(b"data: ")) == ["x" * 100] * 2000
