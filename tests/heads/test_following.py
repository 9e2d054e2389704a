"""A head's cache follows its target's: however a text got there, the head's logits are the same."""

import zlib
from collections import defaultdict
from dataclasses import replace

import pytest

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.speculation.drafters.models.chain import Chain
from tests.support.scripted_model import drain, generate
from tests.support.tiny_engines import (
    OFF,
    assert_no_cell_leaks,
    exact,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import tiny_prompt

CONTEXT = 768


@pytest.fixture
def engine(files):
    loaded = load_tiny(*files, ctx_size=CONTEXT, batch_size=96)
    yield loaded
    assert_no_cell_leaks(loaded)
    head = loaded.kv_cache.consumers[0]._head
    assert not any(head.held(slot) for slot in range(head.limits.slots))


@pytest.fixture(scope="module")
def reference(files):
    return load_tiny(*files)


@pytest.fixture
def turn(pair):
    def request(prompt, **fields):
        defaults = {"speculation": fixed(pair.kind, 2), "cache_prompt": True, "max_tokens": 24}
        return tiny_request(prompt, **defaults | fields)

    return request


@pytest.fixture
def assert_as_if_alone(reference, pair, monkeypatch):
    """Runs the request again from nothing, and compares the target's and the head's logits."""
    seen, extend = defaultdict(dict), Chain.extend

    def recorded(chain, row, *arguments):
        sequence = chain.sequence
        seen[sequence.request.id][tuple(sequence.tokens), *chain.ahead] = zlib.crc32(row.tobytes())
        return extend(chain, row, *arguments)

    monkeypatch.setattr(Chain, "extend", recorded)

    def check(request, outcome):
        alone = replace(without_speculation(request), speculation=fixed(pair.kind, 2), choices=1)
        assert exact(outcome) == exact(generate(reference, alone))
        ours, expected = seen[request.id], seen[alone.id]
        common = ours.keys() & expected.keys()
        assert len(common) >= 4
        assert [ours[key] for key in common] == [expected[key] for key in common]

    return check


def test_chunked_prompts_in_one_batch_with_retrieval_beside_them(
    engine, turn, assert_as_if_alone, monkeypatch
):
    # However fast the model, a chunk leaves rows for drafts.
    monkeypatch.setattr("foredraft.engine.batch_builder._SHARED_CHUNK_SECONDS", 0.0)
    requests = [turn(tiny_prompt(length, seed)) for seed, length in enumerate([300, 20, 110])]
    requests.append(turn(tiny_prompt(90, 3), speculation=SpeculativeConfig(draft_max=2)))
    requests.insert(1, turn(tiny_prompt(50, 4), speculation=OFF))
    for request, outcome in zip(requests, run_together(engine, requests), strict=True):
        if request.speculation != OFF:
            assert_as_if_alone(request, outcome)


def test_a_retry_and_the_next_turn_reuse_the_cache(engine, turn, assert_as_if_alone, head_passes):
    prompt = tiny_prompt(200)
    answer = generate(engine, turn(prompt)).ids
    for request in (turn(prompt), turn((*prompt, *answer, *tiny_prompt(10, seed=1)))):
        head_passes.clear()
        outcome = generate(engine, request)
        assert outcome.finished.cached_tokens >= 199
        assert sum(head_passes) < 150
        assert_as_if_alone(request, outcome)


@pytest.mark.parametrize("max_tokens", [1, 24], ids=["before any draft", "after drafts"])
def test_a_swapped_out_conversation_keeps_the_heads_state(
    engine, turn, assert_as_if_alone, max_tokens
):
    prompt = tiny_prompt(200)
    answer = generate(engine, turn(prompt, max_tokens=max_tokens)).ids
    generate(engine, turn(tiny_prompt(CONTEXT - 30, seed=1)))
    assert engine.prefix_cache.swapped_bytes > 0
    request = turn((*prompt, *answer, *tiny_prompt(10, seed=1)))
    outcome = generate(engine, request)
    assert outcome.finished.cached_tokens >= 200
    assert_as_if_alone(request, outcome)


def test_choices_feed_their_prompt_once(engine, turn, assert_as_if_alone, head_passes):
    request = turn(tiny_prompt(200), choices=3, max_tokens=12)
    head_passes.clear()
    engine.submit(request)
    outcomes = drain(engine)
    # Recurrent and sliding-window targets copy a prefix, and so do their heads.
    copies = 1 if engine.info.rollback == "truncate" else 3
    assert sum(head_passes) < 200 * copies + 150
    assert_as_if_alone(request, outcomes[request.id, 2])


@pytest.mark.parametrize("earlier", [None, OFF], ids=["drafted", "not drafted"])
def test_a_fork_of_an_earlier_request_is_drafted(engine, turn, reference, earlier):
    generate(engine, turn(tiny_prompt(200), speculation=earlier, boundaries=(100,)))
    request = turn((*tiny_prompt(100), *tiny_prompt(30, seed=1)), max_tokens=48)
    outcome = generate(engine, request)
    assert outcome.finished.cached_tokens >= 100
    assert outcome.drafted.accepted_tokens >= 8
    assert exact(outcome) == exact(generate(reference, without_speculation(request)))


def test_requests_that_outgrow_the_pool_keep_their_heads(engine, turn, assert_as_if_alone):
    requests = [turn(tiny_prompt(290, seed), max_tokens=110) for seed in range(2)]
    assert_as_if_alone(requests[1], run_together(engine, requests)[1])
