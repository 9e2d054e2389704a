"""The next turn is computed between requests, on attention, sliding-window and hybrid models."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from foredraft.contracts.requests import IdlePrefillRequest
from tests.heads.pairs import PAIRS
from tests.kv_cache.agent import Agent, load_with_disk, text
from tests.kv_cache.test_prefix_cache import MEMORIES
from tests.support.reciter import Reciter
from tests.support.scripted_model import generate
from tests.support.tiny_engines import (
    OFF,
    assert_no_cell_leaks,
    exact,
    fixed,
    load_tiny,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import write_tiny_model

# An agent's own message, and the start of the answer.
OWN_TOKENS = 44


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35"])
def model(request, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), request.param)


def predict(engine, agent, client="", **fields):
    """Sends what the server does: the next prompt, as far as the next message's first token."""
    agent.user()
    request = agent.request(**fields)
    agent.messages.pop()
    known = vars(request) | {"prompt": request.prompt[: request.boundaries[-2] + 1]}
    known |= {"boundaries": request.boundaries[:-1], "last_user_end": None}
    engine.prefill_when_idle(IdlePrefillRequest(**known, client=client))
    assert not engine.busy


def pause(engine):
    while engine.work_while_idle():
        pass


def next_turn(engine, agent, **fields):
    """The tokens that it computes beyond its own. Also checks that no logit has changed."""
    agent.user()
    request = agent.request(**fields)
    outcome = generate(engine, request)
    return len(request.prompt) - outcome.finished.cached_tokens - OWN_TOKENS, request, outcome


def counts(engine):
    tokens = engine.stats().idle_prefill_tokens
    return tokens.get("used", 0), tokens.get("wasted", 0)


def plain(prompt, **fields):
    return tiny_request(prompt, OFF, cache_prompt=True, max_tokens=2, **fields)


def cached(engine, request):
    return generate(engine, replace(request, id=f"{request.id} again")).finished.cached_tokens


@pytest.mark.parametrize("context", [4096, 1280], ids=["both fit", "one fits"])
def test_the_next_turn_computes_only_itself_and_the_old_branch_stays(model, context):
    engine, agent = load_tiny(model, ctx_size=context), Agent()
    last, _ = agent.turn(engine)[-1]
    predict(engine, agent)
    pause(engine)
    beyond, request, outcome = next_turn(engine, agent)
    assert beyond == 0 and outcome.finished.cache_miss is None
    used, wasted = counts(engine)
    assert used > 550 and not wasted
    assert cached(engine, last) >= len(last.prompt) - 8
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))
    assert_no_cell_leaks(engine)


def test_a_request_interrupts_it_and_it_goes_on_afterwards(model):
    engine, agent = load_tiny(model, ctx_size=4096, batch_size=64), Agent()
    agent.turn(engine)
    predict(engine, agent)
    for _ in range(3):
        engine.work_while_idle()
    # Another conversation with the same system prompt is not the next turn.
    generate(engine, plain((*agent.messages[0][2], *text(60)), boundaries=(200,)))
    pause(engine)
    assert next_turn(engine, agent)[0] == 0
    assert counts(engine)[1] == 0


def test_a_turn_that_comes_early_uses_what_is_there_and_ends_it(model):
    engine, agent = load_tiny(model, ctx_size=4096, batch_size=64), Agent()
    agent.turn(engine)
    predict(engine, agent)
    for _ in range(3):
        engine.work_while_idle()
    _, request, outcome = next_turn(engine, agent)
    used, wasted = counts(engine)
    assert 0 < used <= 3 * 64 and not wasted and not engine.work_while_idle()
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))


def test_a_reply_that_comes_back_changed_loses_only_itself(model):
    engine, agent = load_tiny(model, ctx_size=4096), Agent()
    agent.turn(engine)
    agent.messages[-1] = "assistant", (), text(80)
    predict(engine, agent)
    pause(engine)
    agent.messages[-1] = "assistant", (), text(80)
    assert next_turn(engine, agent)[0] <= 84
    used, wasted = counts(engine)
    assert used > 500 and 75 <= wasted <= 84


@pytest.mark.parametrize("disk", [False, True])
def test_without_host_memory_it_runs_only_if_the_disk_has_the_others(model, tmp_path, disk):
    options = {"ctx_size": 1536, "cache_ram_mb": 0, "cache_disk_mb": None if disk else 0}
    engine, agent = load_with_disk(model, tmp_path, **options), Agent()
    last, _ = agent.turn(engine)[-1]
    generate(engine, other := plain(text(400)))
    predict(engine, agent)
    pause(engine)
    assert cached(engine, other) == 399
    assert cached(engine, last) >= len(last.prompt) - 8
    next_turn(engine, agent)
    assert (sum(counts(engine)) > 0) == disk


def test_what_it_computed_goes_before_a_conversation_that_has_nowhere_to_go():
    server = Reciter({"cells": 512}, cache_bytes=0, config=OFF)
    used, guess = [1] * 200, [2] * 200
    server.answer(used, [])
    server.engine.prefill_when_idle(IdlePrefillRequest("guess", tuple(guess)))
    pause(server.engine)
    assert server.runner.used_cells == 399
    server.answer([3] * 200, [])
    assert server.answer(used, []).finished.cached_tokens == 199


def test_it_backs_off_for_a_client_whose_turns_never_match_and_for_no_other():
    server = Reciter({"cells": 16384}, config=OFF)
    engine, runs = server.engine, []

    def converse(agent, client, *, changes):
        agent.user()
        server.answer(agent.request().prompt, [], boundaries=agent.request().boundaries)
        agent.messages.append(("assistant", (), text(60)))
        before = len(server.runner.passes)
        predict(engine, agent, client)
        pause(engine)
        if changes:
            agent.messages[-1] = "assistant", (), text(60)
        return len(server.runner.passes) > before

    fickle, steady = Agent(), Agent()
    for _ in range(16):
        runs.append(converse(fickle, "fickle", changes=True))
        assert converse(steady, "steady", changes=False)
    assert runs[0] and sum(runs[8:]) <= 2
    assert [converse(fickle, "fickle", changes=False) for _ in range(20)][-3:] == [True] * 3


def test_another_key_gains_nothing_from_it(model):
    engine, agent = load_tiny(model, ctx_size=4096), Agent()
    agent.turn(engine, calls=1)
    predict(engine, agent)
    pause(engine)
    assert next_turn(engine, agent, cache_salt="other")[2].finished.cached_tokens == 0
    assert counts(engine) == (0, 0)


def test_a_pass_that_fails_costs_only_the_prediction(model, monkeypatch, caplog):
    engine, agent = load_tiny(model, ctx_size=4096), Agent()
    agent.turn(engine, calls=1)
    predict(engine, agent)
    with monkeypatch.context() as patched:
        patched.setattr(engine.kv_cache.runner, "submit", lambda *_, **__: 1 / 0)
        pause(engine)
    assert "Idle prefill failed" in caplog.text
    _, request, outcome = next_turn(engine, agent)
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))
    assert_no_cell_leaks(engine)


@pytest.mark.parametrize(
    "pair", ["mtp-in-qwen35", "mtp-beside-gemma4", "dspark-deepseek4", "eagle3-llama"]
)
def test_a_trained_head_follows_it(tmp_path, pair):
    path, head = PAIRS[pair].write(tmp_path)
    kind, agent = PAIRS[pair].kind, Agent()
    engine = load_tiny(path, head, {"spec_type": kind})
    agent.user()
    generate(engine, agent.request(speculation=fixed(kind)))
    agent.messages.append(("assistant", (), text(100)))
    predict(engine, agent, speculation=fixed(kind))
    pause(engine)
    beyond, request, outcome = next_turn(engine, agent, speculation=fixed(kind))
    (feed,) = engine.kv_cache.consumers
    longest = max(feed._trails, key=lambda trail: trail.end)
    assert beyond == 0 and longest.first == 0 and longest.end >= len(request.prompt)
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))


@pytest.mark.parametrize("memory", MEMORIES)
@settings(
    max_examples=15, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.randoms(use_true_random=False), st.sampled_from([0, 20_000, 1 << 20]))
def test_in_any_order_of_events_each_slot_holds_its_own_tokens(caplog, memory, pick, cache_bytes):
    """The scripted model fails on a state that is not its tokens' own, and on a full cache."""
    limits = {"cells": 1024, "batch_rows": 64} | MEMORIES[memory]
    server, agents = Reciter(limits, cache_bytes=cache_bytes, config=OFF), [Agent(60), Agent(60)]
    for _ in range(12):
        agent = pick.choice(agents)
        if len(agent.messages) > 9:
            del agent.messages[1:]
        agent.user()
        if pick.random() < 0.5:
            agent.tool_call()
        request = agent.request()
        server.answer(request.prompt, [], boundaries=request.boundaries)
        agent.messages.append(("assistant", (), text(40)))
        predict(server.engine, agent)
        for _ in range(pick.choice([0, 1, 2, 30])):
            server.engine.work_while_idle()
        assert server.engine.prefix_cache.running_slots == []
        assert not caplog.records
        held = server.engine.kv_cache.tokens
        assert [server.runner.tokens(slot) for slot in range(len(held))] == held
        assert server.engine.prefix_cache.swapped_bytes <= cache_bytes
