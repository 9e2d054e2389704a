"""What runs during a pass, and what never runs on the step's thread."""

import threading

from foredraft.contracts.events import Delta, Finished
from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest, Grammar
from foredraft.contracts.runner import PendingPass
from foredraft.engine import output_processor
from foredraft.sampling import constraint
from tests.support.scripted_model import ScriptedRunner, babbler, collect, drain, scripted_engine


def request(name, max_tokens, **fields):
    return GenerationRequest(
        name, tuple(b"abc"), SamplingConfig(seed=1), None, max_tokens, **fields
    )


def test_a_steps_events_leave_between_the_next_submit_and_its_wait():
    runner, order = ScriptedRunner(babbler()), []

    def submit(entries, **_):
        order.append("submit")
        return PendingPass(lambda: order.append("wait") or (runner.decode(entries), None))

    runner.submit = submit
    engine = scripted_engine(runner)
    engine.stream_to(lambda events: order.extend(type(event) for event in events))
    engine.submit(request("a", 2))
    while engine.busy:
        assert engine.step() == []
    assert order == ["submit", "wait", "submit", Delta, "wait", Delta, Finished]


def test_other_requests_go_on_while_a_prediction_is_compared(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(output_processor, "predicted_tokens", lambda *_: release.wait(60) and 2)
    engine, outcomes = scripted_engine(ScriptedRunner(babbler())), {}
    engine.submit(request("predicted", 3, prediction=tuple(b"abcde")))
    engine.submit(request("other", 40))
    while ("other", 0) not in outcomes or not outcomes["other", 0].finished:
        collect(engine.step(), outcomes)
    assert engine.busy and outcomes["predicted", 0].finished is None
    release.set()
    finished = drain(engine, outcomes)["predicted", 0].finished
    assert (finished.accepted_prediction_tokens, finished.rejected_prediction_tokens) == (2, 3)


def test_a_grammar_is_compiled_once_for_all_choices_and_only_by_prepare(monkeypatch):
    calls, compiled = [], constraint.compiled
    monkeypatch.setattr(constraint, "compiled", lambda g: (calls.append(g), compiled(g))[1])
    engine = scripted_engine(ScriptedRunner(babbler()))
    asked = request("a", 20, choices=3, grammar=Grammar("lark", "start: /[ab]{5}c/", "grammar"))
    assert engine.needs_preparing(asked)
    engine.prepare(asked)
    assert len(calls) == 1
    engine.submit(asked)
    texts = [outcome.text for outcome in drain(engine).values()]
    assert [(len(text), text[-1]) for text in texts] == [(6, "c")] * 3
    assert len(calls) == 1
