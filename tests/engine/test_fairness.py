"""Who goes first, counted in passes of a scripted model with stated costs."""

import itertools
import time
from dataclasses import replace

import pytest

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from tests.support.scripted_model import (
    STEEP_CURVE,
    ScriptedRunner,
    babbler,
    collect,
    drain,
    generate,
    scripted_engine,
)

MODEL = babbler()
CHUNK = 64
ROLLBACKS = [{}, {"rollback": "window", "window": 12}, {"rollback": "restore"}]
# Simulated: from 32 rows on, a pass uploads experts for 1.2 s, and each row takes 0.3 ms.
UPLOADING_CURVE = ((1, 0.03), (31, 0.3), (32, 1.2096), (64, 1.2192))


class Clients:
    def __init__(self, parallel=4, curve=STEEP_CURVE, **limits):
        limits = {"cells": 16384, "batch_rows": CHUNK, "output_rows": 32, **limits}
        self.runner, self.outcomes = ScriptedRunner(MODEL, **limits), {}
        plain = SpeculativeConfig(spec_type="none")
        self.engine = scripted_engine(self.runner, config=plain, curve=curve, parallel=parallel)

    def send(self, name, length=5, max_tokens=1, **fields):
        prompt = tuple(itertools.islice(itertools.cycle(f"{name}.".encode()), length))
        request = GenerationRequest(name, prompt, SamplingConfig(seed=1), None, max_tokens)
        self.engine.submit(request := replace(request, **fields))
        return request

    def step(self, count=1):
        for _ in range(count):
            collect(self.engine.step(), self.outcomes)

    def has_ended(self, name):
        return (name, 0) in self.outcomes and self.outcomes[name, 0].finished is not None

    def steps_until_ended(self, name, meanwhile=lambda step: None):
        for step in range(5000):
            if self.has_ended(name):
                return step
            meanwhile(step)
            self.step()
        raise AssertionError(f"{name} never ended")


@pytest.mark.parametrize("limits", ROLLBACKS)
@pytest.mark.parametrize("long_prompts", [1, 6])
def test_a_short_turn_takes_no_more_passes_behind_long_prompts_than_alone(limits, long_prompts):
    steps = []
    for count in (0, long_prompts):
        clients = Clients(**limits)
        first = clients.send("turn", 500)
        drain(clients.engine)
        for number in range(count):
            clients.send(f"{number}", 1000)
        clients.step(25 if count > 1 else 3)
        clients.send("next", prompt=(*first.prompt, *b"twenty more tokens.."))
        before = len(clients.runner.passes)
        # A step's events come out of the one after it.
        passes = clients.steps_until_ended("next") - 1
        steps.append(
            [sum(e.rows for e in each) for each in clients.runner.passes[before:][:passes]]
        )
    assert steps[0] == steps[1]


def test_prompts_of_one_length_are_computed_one_after_another():
    clients = Clients()
    for name in "abc":
        clients.send(name, 10 * CHUNK)
    assert [clients.steps_until_ended(name) for name in "abc"] == pytest.approx([10] * 3, abs=1)


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_long_prompt_ends_although_short_ones_never_stop_coming(monkeypatch, parallel):
    clients = Clients(parallel)
    monkeypatch.setattr(time, "perf_counter", lambda: 1.0 + len(clients.runner.passes))
    clients.send("long", 10 * CHUNK)
    assert clients.steps_until_ended("long", lambda step: clients.send(f"{step}", 40)) < 200


def test_the_shortest_waiting_prompt_gets_the_next_slot():
    clients = Clients(parallel=1)
    for name, length in (("long", 900), ("middle", 300), ("short", 20)):
        clients.send(name, length)
    assert [name for name, _ in drain(clients.engine)] == ["short", "middle", "long"]


@pytest.mark.parametrize("limits", ROLLBACKS)
@pytest.mark.parametrize("key", ["a", "b"])
def test_many_choices_give_a_slot_up_at_once_and_go_on_unchanged(limits, key):
    clients = Clients(slots=4, **limits)
    many = clients.send("many", 40, 30, choices=8, key="a")
    clients.step(10)
    clients.send("one", key=key)
    assert clients.steps_until_ended("one") <= 3
    drain(clients.engine, clients.outcomes)
    alone = Clients(**limits).engine
    alone.submit(many)
    assert all(clients.outcomes[name].ids == each.ids for name, each in drain(alone).items())


def test_a_key_that_fills_the_queue_keeps_only_its_share_of_the_slots():
    clients = Clients()
    for key in "ab":
        for number in range(20):
            clients.send(f"{key}{number}", max_tokens=100, key=key)
        clients.step(8)
    assert sorted(each.request.key for each in clients.engine.scheduler.running) == [*"aabb"]


def test_with_one_slot_keys_take_turns_and_so_do_the_prompts_of_different_requests():
    clients = Clients(parallel=1)
    for number in range(5):
        clients.send(f"a{number}", key="a", parent_id="list")
    clients.step()
    clients.send("b", key="b")
    clients.send("lone", key="a")
    clients.step()
    order = [name for name, _ in drain(clients.engine, clients.outcomes)]
    assert order.index("b") == 1
    assert order.index("lone") <= 3


def test_time_behind_another_prompt_is_queue_time(monkeypatch):
    clients = Clients()
    monkeypatch.setattr(time, "perf_counter", lambda: 1.0 + len(clients.runner.passes))
    clients.send("long", 10 * CHUNK)
    clients.step(2)
    clients.send("short", 3 * CHUNK)
    outcomes = drain(clients.engine)
    times = {name: outcomes[name, 0].finished for name in ("long", "short")}
    assert (times["short"].queue_seconds, times["short"].prefill_seconds) == (0, 3)
    assert (times["long"].queue_seconds, times["long"].prefill_seconds) == (3, 10)


def test_a_lone_prompt_is_cut_into_whole_micro_batches_where_those_are_slow():
    clients = Clients(batch_rows=512, ubatch_rows=128)
    generate(clients.engine, GenerationRequest("a", (1,) * 512, max_tokens=1))
    assert [each[0].rows for each in clients.runner.passes] == [128] * 4


def test_beside_a_reply_a_prompt_uploads_experts_at_most_twice_as_often_as_alone():
    def uploads(replies):
        clients = Clients(curve=UPLOADING_CURVE, batch_rows=4096, ubatch_rows=4096)
        for number in range(replies):
            clients.send(f"{number}", max_tokens=50)
        clients.step()
        clients.send("long", 12_000)
        clients.steps_until_ended("long")
        return sum(sum(e.rows for e in each) >= 32 for each in clients.runner.passes)

    assert uploads(0) == 3
    assert uploads(1) <= 6


def test_a_lone_prompt_has_shorter_chunks_while_other_programs_hold_cores(monkeypatch):
    clients = Clients(batch_rows=512, curve=((1, 0.01), (64, 0.64)))
    clients.send("long", 2000)
    for is_short in (True, False):
        monkeypatch.setattr(ScriptedRunner, "short_of_cores", is_short)
        clients.step()
    busy, free = (each[0].rows for each in clients.runner.passes)
    assert busy < free == 512
