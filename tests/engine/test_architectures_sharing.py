"""Batching, the prefix cache and swapping, on a generated model of each architecture."""

import pytest

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import Guidance
from tests.sampling.cases import accepted_and_rejected
from tests.support.scripted_model import collect, drain, generate
from tests.support.tiny_engines import (
    assert_no_cell_leaks,
    exact,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import ARCHITECTURES, tiny_prompt, write_tiny_model

CONTEXT = 768


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models"), request.param)


@pytest.fixture
def engine(model):
    loaded = load_tiny(model, ctx_size=CONTEXT, batch_size=128)
    yield loaded
    assert_no_cell_leaks(loaded)


@pytest.fixture(scope="module")
def plain(model):
    reference = load_tiny(model)
    return lambda request: exact(generate(reference, without_speculation(request)))


def turn(prompt, *boundaries, **fields):
    return tiny_request(prompt, fixed("suffix"), cache_prompt=True, boundaries=boundaries, **fields)


@pytest.mark.parametrize("schedule", ["measured", "heuristic", "fixed"])
def test_requests_in_one_batch_each_get_their_own_output(engine, plain, schedule):
    speculation = SpeculativeConfig(schedule=schedule, draft_max=20)
    requests = [
        tiny_request(tiny_prompt(length, seed), speculation, temperature=seed % 2)
        for seed, length in enumerate([90, 200, 40, 150, 60])
    ]
    guidance = Guidance(1.5, tiny_prompt(35, seed=9))
    requests.insert(2, tiny_request(tiny_prompt(50), speculation, guidance=guidance))
    for request, outcome in zip(requests, run_together(engine, requests), strict=True):
        assert accepted_and_rejected(outcome.drafted)
        assert exact(outcome) == plain(request)


def test_requests_that_outgrow_the_pool_are_resumed_exactly(engine, plain):
    requests = [turn(tiny_prompt(150, seed), max_tokens=150) for seed in range(3)]
    outcomes, waited = {}, False
    for request in requests:
        engine.submit(request)
    while engine.busy:
        collect(engine.step(), outcomes)
        waited |= len(outcomes) == len(requests) and engine.stats().waiting > 0
    assert waited
    assert [exact(outcomes[r.id, 0]) for r in requests] == [plain(r) for r in requests]


def test_choices_share_a_prompt_and_keep_their_own_output(engine):
    def choices(request):
        engine.submit(request)
        outcomes = drain(engine)
        return [outcomes[request.id, choice] for choice in range(3)]

    request = turn(tiny_prompt(100), temperature=1, choices=3)
    drafted, expected = choices(request), choices(without_speculation(request))
    assert [outcome.finished.cached_tokens for outcome in drafted] == [0, 99, 99]
    assert len({tuple(outcome.ids) for outcome in drafted}) == 3
    assert [exact(outcome) for outcome in drafted] == [exact(outcome) for outcome in expected]


def test_a_conversation_resumes_from_its_last_answer(engine, plain):
    first = turn(tiny_prompt(100), 40)
    second = turn((*first.prompt, *generate(engine, first).ids, *tiny_prompt(30, seed=1)), 40, 148)
    outcome = generate(engine, second)
    # A model that restores may have left its last few tokens uncomputed.
    assert outcome.finished.cached_tokens >= (140 if engine.info.rollback == "restore" else 147)
    assert exact(outcome) == plain(second)


@pytest.mark.parametrize(("shared", "boundary"), [(50, 40), (130, 120), (159, 159)])
def test_an_edited_conversation_resumes_from_a_message_boundary(engine, plain, shared, boundary):
    first = turn(tiny_prompt(160), 40, 80, 120)
    generate(engine, first)
    edited = turn((*first.prompt[:shared], 0, *tiny_prompt(30, seed=1)))
    outcome = generate(engine, edited)
    expected = shared if engine.info.rollback == "truncate" else boundary
    # A sliding window may still be there, or an earlier edit may have left a checkpoint.
    assert expected <= outcome.finished.cached_tokens <= shared
    assert exact(outcome) == plain(edited)


def test_a_swapped_out_conversation_is_restored(engine, plain):
    first = turn(tiny_prompt(300), 100, 200)
    answer = generate(engine, first).ids
    generate(engine, turn(tiny_prompt(CONTEXT - 60, seed=1)))
    assert engine.prefix_cache.swapped_bytes > 0
    assert not any(held[:300] == list(first.prompt) for held in engine.kv_cache.tokens)
    for prompt, cached in [((*first.prompt[:200], 0), 200), ((*first.prompt, *answer, 0), 340)]:
        request = turn(prompt)
        outcome = generate(engine, request)
        assert outcome.finished.cached_tokens >= cached
        assert exact(outcome) == plain(request)
