import sys
from types import SimpleNamespace

import pytest

from foredraft.loading.measure import records
from foredraft.platform import cores


class Machine:
    """Eight cores, with a clock that only `run` moves."""

    def __init__(self, monkeypatch):
        self.now = cores.CpuTimes(0.0, 0.0, 8)
        monkeypatch.setattr(cores, "cpu_times", lambda: self.now)
        monkeypatch.setattr(cores.time, "monotonic", lambda: self.now.wall)
        self.free = cores.FreeCores()

    def run(self, seconds, busy):
        self.now = cores.CpuTimes(self.now.wall + seconds, self.now.others + seconds * busy, 8)

    def passes(self, seconds, busy, fills_idle_cores=False):
        """Programs share a core evenly. One that fills idle cores gives way to all the others."""
        self.used = []
        for _ in range(round(seconds / 0.02)):
            with self.free.in_use(8) as threads:
                self.used.append(threads)
                taken = min(busy, 8 * busy / (busy + threads))
                self.run(0.02, max(taken, (8 - threads) * fills_idle_cores))
        return self.free.count


@pytest.mark.parametrize(("busy", "count"), [(0.1, 8), (0.5, 7), (3, 5), (30, 1)])
def test_the_count_follows_other_programs_down_and_up_again(monkeypatch, busy, count):
    machine = Machine(monkeypatch)
    assert machine.passes(2, busy) == count
    assert machine.passes(2, 0) == 8


def test_what_ran_during_a_pause_takes_no_core_from_the_next_request(monkeypatch):
    machine = Machine(monkeypatch)
    machine.passes(2, 0)
    machine.run(60, 8)
    assert machine.passes(0.1, 0) == 8


def test_cores_that_came_free_serve_even_the_shortest_requests(monkeypatch):
    machine = Machine(monkeypatch)
    assert machine.passes(2, 3) == 5
    for _ in range(6):
        machine.run(1, 0)
        machine.passes(0.02, 0)
    assert machine.used == [8]


def test_a_program_that_only_fills_idle_cores_does_not_keep_them(monkeypatch):
    machine = Machine(monkeypatch)
    assert machine.passes(3, 3, fills_idle_cores=True) == 5
    assert machine.passes(5, 0, fills_idle_cores=True) == 8


def test_beside_a_lasting_program_nine_passes_in_ten_leave_it_its_cores(monkeypatch):
    machine = Machine(monkeypatch)
    machine.passes(3, 4)
    machine.passes(60, 4)
    assert set(machine.used) == {4, 8}
    assert machine.used.count(4) > 0.9 * len(machine.used)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells priorities apart")
@pytest.mark.parametrize(("niceness", "others"), [(0, 1), (10, 6)])
def test_its_own_time_is_not_taken_for_others_at_any_priority(monkeypatch, niceness, others):
    own = {"nice" if niceness else "user": 20}
    times = {name: rest + own.get(name, 0) for name, rest in {"user": 1, "nice": 5}.items()}
    monkeypatch.setattr("psutil.cpu_times", lambda percpu: [SimpleNamespace(system=0, **times)])
    monkeypatch.setattr(cores.os, "nice", lambda _: niceness)
    monkeypatch.setattr(cores.time, "process_time", lambda: 20)
    assert cores.cpu_times().others == others


@pytest.mark.parametrize(
    ("logical", "busy", "disturbed"), [(16, 0.1, False), (16, 1, True), (32, 1, False)]
)
def test_a_timing_on_16_cores_is_not_kept_if_a_thread_lacked_one(
    monkeypatch, logical, busy, disturbed
):
    times = iter([cores.CpuTimes(0, 0, logical), cores.CpuTimes(1, busy, logical)])
    monkeypatch.setattr(records, "cpu_times", lambda: next(times))
    monkeypatch.setattr(records, "usable_cores", lambda: logical)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    assert records.Disturbance().happened() == disturbed


def test_this_system_reports_its_cores():
    first, second = cores.cpu_times(), cores.cpu_times()
    assert first.cores == second.cores >= 1
    assert second.wall >= first.wall
