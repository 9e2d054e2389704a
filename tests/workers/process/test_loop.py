import contextlib
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from foredraft.children.protocol import FrameReader, frame
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.events import Delta, Failed, Finished
from foredraft.contracts.model import ModelEngine, SchedulerStats
from foredraft.contracts.requests import GenerationRequest
from foredraft.workers.process import loop
from foredraft.workers.process.messages import Accepted, Cancel, Submit


class CountingEngine(ModelEngine):
    info = None

    def __init__(self):
        self.events = []

    @property
    def busy(self):
        return bool(self.events)

    def submit(self, request):
        self.events = [Delta(request.id, 0, str(number), ()) for number in range(20)]
        self.events += [Finished(request.id, 0, "stop")]

    def step(self):
        return [self.events.pop(0)]

    def stats(self):
        return SchedulerStats()


class OneRequestChannel:
    def __init__(self, command):
        self.commands, self.reports = [command], []

    def receive(self, *, wait):
        if wait is None and not self.commands:
            raise ConnectionResetError
        commands, self.commands = self.commands, []
        return commands

    def send(self, report):
        self.reports.append(report)


@pytest.mark.parametrize(
    ("streamed", "sharing", "reports"), [(True, 0, 23), (True, 1e9, 4), (False, 0, 4)]
)
def test_a_step_sends_one_report_unless_it_can_wait(monkeypatch, streamed, sharing, reports):
    monkeypatch.setattr(loop, "_STATUS_SECONDS", 1e9)
    channel = OneRequestChannel(Submit(GenerationRequest("a", (1,)), streamed))
    with pytest.raises(ConnectionResetError):
        loop.StepLoop(CountingEngine(), channel, sharing).run()
    texts = [item[2] for report in channel.reports for item in report if isinstance(item, tuple)]
    assert texts == [str(number) for number in range(20)]
    assert len(channel.reports) == reports


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (
            "foredraft.workers.process.loop, foredraft.loading.engine",
            {"fastapi", "huggingface_hub"},
        ),
        ("foredraft.api.server", {"foredraft.engine", "huggingface_hub"}),
        ("foredraft.cli.main", {"numpy", "fastapi"}),
    ],
)
def test_each_process_imports_only_what_it_needs(modules, unwanted):
    program = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not unwanted & set(imported)


class SlowToPrepare(CountingEngine):
    """The request "slow" cannot be prepared until another has been answered."""

    def __init__(self, error):
        super().__init__()
        self.error, self.release, self.cancelled = error, threading.Event(), []

    def needs_preparing(self, request):
        return request.id == "slow"

    def prepare(self, request):
        assert self.release.wait(60)
        if self.error:
            raise self.error

    def cancel(self, request_id):
        self.cancelled.append(request_id)


@pytest.mark.parametrize("error", [None, InvalidRequestError("no such rule", "grammar")])
def test_steps_go_on_while_a_request_is_prepared_and_only_then_is_it_answered(error):
    engine, (ours, theirs), reader, items = (
        SlowToPrepare(error),
        socket.socketpair(),
        FrameReader(),
        [],
    )

    def serve():
        with contextlib.suppress(ConnectionError):
            loop.StepLoop(engine, loop.Channel(theirs), 0).run()

    def read_until(wanted):
        while not any(map(wanted, items)):
            items.extend(item for report in reader.feed(ours.recv(1 << 16)) for item in report)

    threading.Thread(target=serve, daemon=True).start()
    with ours:
        slow, quick = (Submit(GenerationRequest(name, (1,)), True) for name in ("slow", "quick"))
        ours.sendall(frame(slow) + frame(Cancel("slow")) + frame(quick))
        read_until(lambda item: isinstance(item, Finished))
        assert Accepted("slow") not in items
        engine.release.set()
        read_until(lambda item: getattr(item, "request_id", "") == "slow")
    answer = next(item for item in items if getattr(item, "request_id", "") == "slow")
    assert isinstance(answer, Failed if error else Accepted)
    assert engine.cancelled == ["slow", "slow"]


class ChunkingEngine(CountingEngine):
    """Each step is a chunk that takes a minute, and a short turn arrives during the first."""

    def __init__(self, channel, has_grammar):
        super().__init__()
        self.channel, self.has_grammar, self.now, self.started = channel, has_grammar, 0.0, {}

    def stream_to(self, sink):
        self.sink = sink

    def needs_preparing(self, request):
        return self.has_grammar and request.id == "short"

    def prepare(self, request):
        time.sleep(0.01)

    def submit(self, request):
        self.started[request.id] = self.now
        super().submit(request)

    def step(self):
        self.sink(super().step())
        if not self.now:
            self.channel.commands.append(Submit(GenerationRequest("short", (1,)), True))
        self.now += 60
        return []


@pytest.mark.parametrize("has_grammar", [False, True])
def test_a_request_that_arrives_during_a_chunk_waits_for_no_other(monkeypatch, has_grammar):
    channel = OneRequestChannel(Submit(GenerationRequest("long", (1,)), True))
    channel.wake = lambda: None
    engine = ChunkingEngine(channel, has_grammar)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: engine.now))
    with pytest.raises(ConnectionResetError):
        loop.StepLoop(engine, channel, 0).run()
    assert engine.started == {"long": 0, "short": 60}
