import subprocess
import sys

import pytest

from foredraft.contracts.events import Delta, Finished
from foredraft.contracts.model import EngineLoad
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.workers import child
from foredraft.workers.messages import Submit


class CountingEngine:
    def __init__(self):
        self.events = []

    @property
    def busy(self):
        return bool(self.events)

    def submit(self, request):
        self.events = [Delta(request.id, 0, str(number), ()) for number in range(20)]
        self.events += [
            Finished(request.id, 0, "stop", None, 1, 0, 20, 0, 0, 0, SpeculationStats())
        ]

    def step(self):
        return [self.events.pop(0)]

    def load(self):
        return EngineLoad()


class OneRequestChannel:
    def __init__(self, command):
        self.commands, self.reports = [command], []

    def receive(self, *, wait):
        if wait and not self.commands:
            raise ConnectionResetError
        commands, self.commands = self.commands, []
        return commands

    def send(self, report):
        self.reports.append(report)


@pytest.mark.parametrize(
    ("streamed", "sharing", "reports"), [(True, 0, 22), (True, 1e9, 3), (False, 0, 3)]
)
def test_a_step_sends_one_report_unless_it_can_wait(monkeypatch, streamed, sharing, reports):
    monkeypatch.setattr(child, "_STATUS_SECONDS", 1e9)
    channel = OneRequestChannel(Submit(GenerationRequest("a", (1,)), streamed))
    with pytest.raises(ConnectionResetError):
        child.StepLoop(CountingEngine(), channel, sharing).run()
    texts = [item[2] for report in channel.reports for item in report if isinstance(item, tuple)]
    assert texts == [str(number) for number in range(20)]
    assert len(channel.reports) == reports


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("foredraft.workers.child, foredraft.engine.loading", {"fastapi", "huggingface_hub"}),
        ("foredraft.api.server", {"foredraft.engine", "huggingface_hub"}),
        ("foredraft.cli.main", {"numpy", "fastapi"}),
    ],
)
def test_each_process_imports_only_what_it_needs(modules, unwanted):
    program = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not unwanted & set(imported)
