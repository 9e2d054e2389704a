"""A failure in one request's own work ends that request, and no other."""

import numpy as np
import pytest

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.events import Failed
from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest, Grammar
from foredraft.engine.detokenizer import Detokenizer
from foredraft.sampling.constraint import Constraint
from foredraft.sampling.processors import LogitBias
from tests.support.scripted_model import (
    ScriptedRunner,
    babbler,
    collect,
    drain,
    generate,
    scripted_engine,
)

SAMPLING = SamplingConfig(seed=1)
OTHER = GenerationRequest("other", tuple(b"abc"), SAMPLING, max_tokens=40)
BAD = {"id": "bad", "prompt": tuple(b"bad prompt"), "sampling": SAMPLING, "choices": 2}


def assert_fails_alone(request, cause, model=None):
    engine, events = scripted_engine(ScriptedRunner(model or babbler())), []
    engine.submit(OTHER)
    events += engine.step()
    engine.submit(request)
    while engine.busy:
        events += engine.step()
    (failed,) = [event for event in events if isinstance(event, Failed)]
    assert failed is [event for event in events if event.request_id == "bad"][-1]
    assert isinstance(failed.error, ModelFailedError) and cause in str(failed.error)
    alone = generate(scripted_engine(ScriptedRunner(babbler())), OTHER)
    assert collect(events, {})["other", 0].ids == alone.ids
    assert not engine.prefix_cache.running_slots


def broken(*_):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize(
    ("owner", "method", "fields"),
    [
        (LogitBias, "commit", {"logit_bias": {1: 1.0}}),
        (Constraint, "process", {"grammar": Grammar("lark", "start: /[ab]+/", "grammar")}),
    ],
)
def test_a_processor_or_grammar_that_raises(monkeypatch, owner, method, fields):
    monkeypatch.setattr(owner, method, broken)
    assert_fails_alone(GenerationRequest(**BAD, **fields), "ZeroDivisionError: a bug")


@pytest.mark.parametrize("method", ["add", "take"])
@pytest.mark.parametrize("max_tokens", [1, 30])
def test_a_detokenizer_that_raises(monkeypatch, method, max_tokens):
    real = getattr(Detokenizer, method)
    monkeypatch.setattr(
        Detokenizer, method, lambda s, *a, **k: broken() if s._has_stops else real(s, *a, **k)
    )
    assert_fails_alone(GenerationRequest(**BAD, stop=("!",), max_tokens=max_tokens), "a bug")


def test_a_scored_prompt_whose_logits_are_nan():
    def model(context):
        return babbler()(context) * (np.nan if bytes(context) == b"bad" else 1)

    request = GenerationRequest(**BAD, prompt_logprobs=1, max_tokens=1)
    assert_fails_alone(request, "not finite", model)


def test_a_request_that_cannot_be_set_up_is_refused_with_a_typed_error(monkeypatch):
    monkeypatch.setattr(LogitBias, "__init__", broken)
    engine = scripted_engine(ScriptedRunner(babbler()))
    engine.submit(OTHER)
    with pytest.raises(ModelFailedError, match="a bug"):
        engine.submit(GenerationRequest(**BAD, logit_bias={1: 1.0}))
    assert drain(engine)["other", 0].finished
