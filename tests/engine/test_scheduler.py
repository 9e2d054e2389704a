import pytest

from foredraft.contracts.errors import ContextOverflowError, InvalidRequestError, ModelFailedError
from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from tests.support.scripted_model import (
    ScriptedRunner,
    babbler,
    collect,
    drain,
    generate,
    scripted_engine,
)

MODEL = babbler()
PLAIN = SpeculativeConfig(spec_type="none")


def request(name, length, max_tokens=None, **fields):
    sampling = SamplingConfig(seed=1)
    return GenerationRequest(
        name, tuple(name.encode() * length), sampling, None, max_tokens, **fields
    )


def test_a_long_prompt_is_computed_in_chunks_while_another_request_streams():
    runner = ScriptedRunner(MODEL, batch_rows=32)
    engine = scripted_engine(runner)
    engine.submit(request("a", 5, 300))
    engine.step()
    engine.submit(request("b", 200, 1))
    for _ in range(6):
        assert [event.request_id for event in engine.step()] == ["a"]
        assert sum(entry.rows for entry in runner.passes[-1]) == 32


def test_requests_past_parallel_wait_their_turn():
    engine = scripted_engine(ScriptedRunner(MODEL), parallel=2)
    for name in "abc":
        engine.submit(request(name, 5, 20))
    outcomes = collect(engine.step(), {})
    assert (engine.stats().running, engine.stats().waiting) == (2, 1)
    assert all(len(outcome.ids) == 20 for outcome in drain(engine, outcomes).values())


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_when_the_pool_fills_the_youngest_request_waits_and_then_goes_on_unchanged(cache_bytes):
    engine = scripted_engine(ScriptedRunner(MODEL, cells=256), cache_bytes=cache_bytes)
    requests = [request(name, 40, 200) for name in "ab"]
    for each in requests:
        engine.submit(each)
    outcomes, states = {}, []
    while engine.busy:
        collect(engine.step(), outcomes)
        states.append((engine.stats().running, engine.stats().waiting))
    assert states.index((2, 0)) < states.index((1, 1))
    for each in requests:
        assert (
            outcomes[each.id, 0].ids == generate(scripted_engine(ScriptedRunner(MODEL)), each).ids
        )


@pytest.mark.parametrize("max_tokens", [None, 10_000])
def test_the_answer_and_its_drafts_are_clamped_to_the_room_left(max_tokens):
    config = SpeculativeConfig(schedule="fixed", draft_max=32)
    engine = scripted_engine(ScriptedRunner(MODEL, cells=100), config=config)
    outcome = generate(engine, request("a", 60, max_tokens))
    assert (outcome.finished.completion_tokens, outcome.finished.reason) == (40, "length")
    assert outcome.drafted.draft_tokens > 0


def test_a_prompt_that_does_not_fit_is_refused_with_both_counts():
    with pytest.raises(ContextOverflowError, match=r"is 100 tokens.*has 130 tokens"):
        scripted_engine(ScriptedRunner(MODEL, cells=100)).submit(request("a", 130))


@pytest.mark.parametrize(("prompt", "cause"), [((), "is empty"), ((1, 257), "outside 0 to 256")])
def test_a_prompt_that_would_abort_llama_cpp_is_refused(prompt, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        scripted_engine(ScriptedRunner(MODEL)).submit(GenerationRequest("a", prompt))


def test_a_failed_pass_fails_its_requests_and_the_next_one_is_served():
    def failing(context):
        if context[0] == ord("b") and len(context) > 10:
            raise ModelFailedError("the device was lost")
        return MODEL(context)

    runner = ScriptedRunner(failing)
    engine = scripted_engine(runner)
    engine.submit(request("a", 5, 100))
    engine.submit(request("b", 5, 100))
    assert [str(outcome.error) for outcome in drain(engine).values()] == ["the device was lost"] * 2
    assert runner.used_cells == 0
    assert len(generate(engine, request("c", 5, 10)).ids) == 10


def test_with_speculation_off_nothing_is_drafted_and_the_speedup_is_one():
    engine = scripted_engine(ScriptedRunner(MODEL), config=SpeculativeConfig(spec_type="none"))
    stats = generate(engine, request("a", 50, 50)).finished.speculation
    assert (stats.total.drafts, stats.total.acceptance_rate) == (0, None)
    assert (stats.estimated_speedup, stats.overhead_ratio) == (1.0, 0.0)
