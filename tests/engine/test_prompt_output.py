"""What a request can learn of its prompt: logprobs, and the prefill's progress."""

import numpy as np
import pytest

from foredraft.contracts.events import Delta, Finished
from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from tests.support.scripted_model import ScriptedRunner, babbler, generate, scripted_engine

MODEL = babbler()
PROMPT = tuple(b"abc de\nba" * 12)


def events_of(engine, request):
    engine.submit(request)
    events = []
    while engine.busy:
        events += engine.step()
    return [event for event in events if event.request_id == request.id]


@pytest.mark.parametrize("rollback", ["truncate", "restore"])
@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("length", [1, 2, len(PROMPT)])
def test_every_token_of_a_cached_prompt_is_scored_beside_another_request(
    rollback, max_tokens, length
):
    engine, prompt = scripted_engine(ScriptedRunner(MODEL, rollback=rollback)), PROMPT[:length]
    generate(engine, GenerationRequest("earlier", prompt, max_tokens=1))
    engine.submit(GenerationRequest("beside", (97,), max_tokens=20))
    request = GenerationRequest("a", prompt, max_tokens=max_tokens, prompt_logprobs=2)
    first, *_, last = events_of(engine, request)
    assert (last.completion_tokens, last.reason) == (max_tokens, "length")
    rows = [MODEL(list(prompt[:n])).astype(np.float64) for n in range(1, length)]
    expected = [row[t] - np.log(np.exp(row).sum()) for row, t in zip(rows, prompt[1:], strict=True)]
    assert [each.chosen for each in first.prompt_logprobs] == pytest.approx(expected, abs=1e-4)
    assert [each.top[0][0] for each in first.prompt_logprobs] == [row.argmax() for row in rows]


def test_progress_rises_from_the_cached_tokens_to_the_total_before_the_first_token():
    engine = scripted_engine(ScriptedRunner(MODEL, batch_rows=32))
    generate(engine, GenerationRequest("earlier", (*PROMPT[:20], 1), max_tokens=1))
    request = GenerationRequest("a", PROMPT, SamplingConfig(seed=1), None, 5, return_progress=True)
    events = events_of(engine, request)
    assert [(e.progress.total, e.progress.cached, e.progress.processed) for e in events[:4]] == [
        (108, 20, processed) for processed in (20, 52, 84, 108)
    ]
    assert all(isinstance(e, Finished) or not e.progress for e in events[4:])
    assert isinstance(events[4], Delta) and events[4].tokens


def test_a_slow_models_prefill_is_cut_so_that_a_step_is_no_hang():
    runner = ScriptedRunner(MODEL, batch_rows=512, ubatch_rows=128)
    engine = scripted_engine(runner, curve=((1, 0.1), (65, 6.5)))
    engine.limit_step_seconds(5.05)
    generate(engine, GenerationRequest("a", PROMPT, max_tokens=1))
    assert [entries[0].rows for entries in runner.passes] == [50, 50, 8]
