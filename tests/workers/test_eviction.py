import asyncio

import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.workers import settings
from tests.support.server import PUPPET_ENGINE, write_recipe
from tests.workers.pools import answer, ask, on_a_loop, states, until


@on_a_loop
async def test_the_least_recently_used_idle_model_makes_room_and_no_reply_is_cut(new_pool):
    pool = new_pool(max_loaded_models=2, slice_seconds=0.1)
    await asyncio.gather(pool.load("a"), pool.load("b"))
    await answer(await ask(pool, "a", "hi"))
    await pool.load("c")
    assert states(pool) == {"a": "ready", "b": "unloaded", "c": "ready"}

    busy = [(await ask(pool, name, "[slow] [endless]"))[0] for name in "ac"]
    waiting = await ask(pool, "b", "<<at last>>")
    await until(lambda: pool.status("b").reason)
    assert "--max-loaded-models" in pool.status("b").reason
    pool.abort(busy[1])
    assert await answer(waiting) == "at last"
    assert states(pool) == {"a": "ready", "b": "ready", "c": "unloaded"}


@on_a_loop
async def test_a_third_model_gets_a_turn_while_two_are_never_idle(new_pool):
    pool = new_pool(max_loaded_models=2, slice_seconds=0.1)
    await asyncio.gather(pool.load("a"), pool.load("b"))
    endless, _ = await ask(pool, "a", "[slow] [endless]")
    answered = asyncio.Event()

    async def keep_b_busy():
        running = await ask(pool, "b", "[slow] <<one two three four five six>>")
        while not answered.is_set():
            await running[1].get()
            following = await ask(pool, "b", "[slow] <<one two three four five six>>")
            assert (await answer(running)).endswith("six")
            running = following

    busy = asyncio.create_task(keep_b_busy())
    await until(lambda: pool.status("b").requests)
    assert await answer(await ask(pool, "c", "<<my turn>>")) == "my turn"
    answered.set()
    await busy
    assert endless.summary is None
    assert await answer(await ask(pool, "a", "<<still here>>")) == "still here"


@on_a_loop
async def test_a_load_that_is_sure_to_fail_evicts_nothing(new_pool, tmp_path):
    pool = new_pool(max_loaded_models=1)
    pid = (await pool.load("a")).pid
    (tmp_path / "cut.gguf").write_bytes(b"GGUF")
    write_recipe(tmp_path / "recipes", "cut", tmp_path / "cut.gguf")
    for name in ("unfit", "cut"):
        with pytest.raises(ModelLoadError, match=name):
            await pool.load(name)
        assert pool.activity.totals[name].load_failures == 1
    assert states(pool) == {"a": "ready", "unfit": "failed", "cut": "failed"}
    assert pool.status("a").pid == pid


@on_a_loop
async def test_a_load_that_fails_late_brings_the_evicted_model_back_and_evicts_once(new_pool):
    pool = new_pool(max_loaded_models=1)
    await pool.load("a")
    with pytest.raises(ModelLoadError, match="refuses to load"):
        await pool.load("refuse")
    await until(lambda: states(pool)["a"] == "ready")
    pid = pool.status("a").pid
    with pytest.raises(ModelLoadError, match="refuses to load"):
        await pool.load("refuse")
    assert pool.status("a").pid == pid


@on_a_loop
async def test_an_embedding_model_evicts_only_another(new_pool, tmp_path, small_model, monkeypatch):
    monkeypatch.setattr(settings, "POOLING_ENGINE_FACTORY", PUPPET_ENGINE)
    for name, task in {"e1": "embed", "e2": "embed", "r": "rerank"}.items():
        write_recipe(tmp_path / "recipes", name, small_model, options={"task": task})
    pool = new_pool(max_loaded_models=1)
    for name in ("a", "e1", "r", "e2"):
        await pool.load(name)
    assert states(pool) == {"a": "ready", "e1": "unloaded", "r": "ready", "e2": "ready"}


@on_a_loop
async def test_a_model_in_steady_use_outlasts_one_that_came_for_a_request(new_pool, tmp_path):
    pool = new_pool(max_loaded_models=2, slice_seconds=600)
    await pool.load("a")
    pool._supervisors["a"].slice_ends = 0
    visiting = await ask(pool, "gate", "hi")
    await until(lambda: pool._supervisors["gate"].slot)
    returning = await ask(pool, "b", "<<back>>")
    (tmp_path / "gate").touch()
    await answer(visiting)
    pool._supervisors["a"].touch()
    assert await answer(returning) == "back"
    assert states(pool) == {"a": "ready", "gate": "unloaded", "b": "ready"}
