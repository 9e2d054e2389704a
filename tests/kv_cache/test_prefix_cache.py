import pytest

from tests.support.reciter import Reciter
from tests.support.scripted_model import END, collect, drain

SYSTEM = list(range(257, 357))
ANSWER = list(range(600, 610))
MEMORIES = {
    "in the pool": {},
    "swapped out": {"idle_cells_are_free": False},
    "recurrent": {"rollback": "restore", "slots": 2},
    "sliding window": {"rollback": "window", "window": 16, "slots": 2},
}


def text(seed, length=60):
    return [(seed * 7 + index * (seed + 1)) % 251 for index in range(length)]


def computed(server, since=0):
    return sum(len(entry.tokens) for entries in server.runner.passes[since:] for entry in entries)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_follow_up_computes_only_its_new_tokens_despite_side_requests(memory):
    server, prompt = Reciter({"cells": 512} | MEMORIES[memory]), SYSTEM + text(1)
    server.answer(prompt, ANSWER)
    for turn in range(3):
        earlier = len(prompt) + len(ANSWER)
        prompt = [*prompt, *ANSWER, END, *text(turn + 2, 20)]
        for side in range(15):
            server.answer(text(10 + 20 * turn + side), ANSWER)
        since = len(server.runner.passes)
        assert server.answer(prompt, []).finished.cached_tokens >= earlier - 1
        assert computed(server, since) <= 22
        server.answer(prompt, ANSWER)


@pytest.mark.parametrize("memory", MEMORIES)
def test_another_conversation_reuses_the_system_prompt_and_leaves_the_first_whole(memory):
    server, ends = Reciter(MEMORIES[memory]), (len(SYSTEM),)
    server.answer(SYSTEM + text(1), ANSWER, boundaries=ends)
    assert server.answer(SYSTEM + text(2), ANSWER, boundaries=ends).finished.cached_tokens == 100
    assert server.answer(SYSTEM + text(1), ANSWER, boundaries=ends).finished.cached_tokens == 159


def test_a_side_request_copies_a_hybrid_models_prefix_and_leaves_the_conversation_in_the_pool():
    server, ends = Reciter({"rollback": "restore", "slots": 4}), (len(SYSTEM),)
    server.answer(SYSTEM + text(1, 200), ANSWER, boundaries=ends)
    assert server.answer(SYSTEM + text(2), ANSWER, boundaries=ends).finished.cached_tokens == 100
    finished = server.answer(SYSTEM + text(1, 200), ANSWER, boundaries=ends).finished
    assert finished.cached_by_tier == {"device": 299}


def test_nothing_is_reused_without_cache_prompt_or_across_salts():
    server = Reciter()
    server.answer(SYSTEM, ANSWER, cache_salt="a")
    assert (
        server.answer(SYSTEM, ANSWER, cache_salt="a", cache_prompt=False).finished.cached_tokens
        == 0
    )
    assert server.answer(SYSTEM, ANSWER, cache_salt="b").finished.cached_tokens == 0
    assert server.answer(SYSTEM, ANSWER, cache_salt="a").finished.cached_tokens == 99


def test_swapped_out_conversations_stay_within_the_budget_and_the_continued_one_stays():
    server = Reciter({"idle_cells_are_free": False}, cache_bytes=9000)
    server.answer(SYSTEM, ANSWER)
    server.answer(SYSTEM + ANSWER + text(1), ANSWER)
    for side in range(20):
        server.answer(text(side + 2), ANSWER)
        assert 0 < server.engine.prefix_cache.swapped_bytes <= 9000
    assert server.answer(text(2), ANSWER).finished.cached_tokens < 5
    assert server.answer(SYSTEM + ANSWER + text(1), ANSWER).finished.cached_tokens == 169


def test_idle_conversations_leave_the_pool_where_they_would_slow_attention():
    server = Reciter({"idle_cells_are_free": False})
    server.answer(SYSTEM, ANSWER)
    server.engine.submit(server.request(text(1), ANSWER))
    server.engine.step()
    assert server.runner.used_cells == 60


@pytest.mark.parametrize("memory", MEMORIES)
def test_choices_share_one_prefill(memory):
    server = Reciter(MEMORIES[memory])
    server.engine.submit(server.request(SYSTEM, ANSWER[:2], choices=2, cache_prompt=False))
    assert [outcome.ids for outcome in drain(server.engine).values()] == [ANSWER[:2]] * 2
    assert computed(server) < 110


def test_a_prefill_that_is_cancelled_stops_within_a_chunk_and_stays_cached():
    server = Reciter({"batch_rows": 32})
    request = server.request(SYSTEM, ANSWER)
    server.engine.submit(request)
    outcomes = collect(server.engine.step(), {})
    server.engine.cancel(request.id)
    assert drain(server.engine, outcomes)[request.id, 0].finished.reason == "cancelled"
    assert computed(server) == 32
    assert server.answer(SYSTEM, ANSWER).finished.cached_tokens == 32
