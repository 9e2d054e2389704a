import asyncio
import functools
import itertools

import psutil
import pytest
import uvloop

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import ModelFailedError, ModelLoadError, OverloadedError
from foredraft.contracts.events import Delta
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, RecipeOptions
from foredraft.contracts.requests import GenerationRequest
from foredraft.workers.generation import Inbox
from foredraft.workers.opening import open_model
from foredraft.workers.pool import ModelPool
from foredraft.workers.settings import PoolSettings
from tests.support.server import PATIENCE, PUPPET_ENGINE, write_recipe

_IDS = map(str, itertools.count())


def on_a_loop(test):
    """Runs an async test, closes its pools, and checks that they leave no process behind."""

    @functools.wraps(test)
    def run(**fixtures):
        async def main():
            before = psutil.Process().children()
            try:
                await asyncio.wait_for(test(**fixtures), PATIENCE)
            finally:
                await asyncio.gather(*(pool.close() for pool in fixtures["new_pool"].made))
            assert set(psutil.Process().children()) <= set(before)

        uvloop.run(main())

    return run


@pytest.fixture(scope="module")
def opened(small_model):
    recipe = Recipe(model_name="opened", checkpoints={"main": str(small_model)})
    return open_model(ModelSpec(recipe, small_model), [])


@pytest.fixture
def new_pool(tmp_path, small_model, opened):
    for name in "abc":
        write_recipe(tmp_path / "recipes", name, small_model)
    for cue in ("refuse", "abort", "gate"):
        write_recipe(tmp_path / "recipes", cue, small_model, labels=[cue])

    def make(**settings):
        settings = {"first_backoff_seconds": 0.01, **settings}
        pool = ModelPool(Catalog(tmp_path), PoolSettings(PUPPET_ENGINE, **settings))
        # Reading the vocabulary again for each test would double their time.
        pool._last_opened = opened
        make.made.append(pool)
        return pool

    make.made = []
    return make


async def ask(pool, name, text, **fields):
    model, inbox = await pool.open(name), Inbox()
    request = GenerationRequest(next(_IDS), tuple(model.vocabulary.encode(text)), **fields)
    return pool.generate(model, request, inbox, streamed=True), inbox


async def answer(asked):
    generation, inbox = asked
    text = ""
    while isinstance(event := await inbox.get(), Delta):
        text += event.text
    if generation.error:
        raise generation.error
    return text


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def states(pool):
    return {status.name: status.state for status in pool.statuses()}


@on_a_loop
async def test_a_first_request_loads_its_model_and_totals_outlive_an_unload(new_pool):
    pool = new_pool()
    asked = await ask(pool, "a", "[slow] <<one two three>>")
    assert states(pool) == {"a": "loading"}
    await asked[0].answered.wait()
    pid = pool.status("a").pid
    assert await pool.unload("a")
    assert await answer(asked) == "one two three"
    assert not psutil.pid_exists(pid)
    assert not await pool.unload("a")
    assert pool.activity.totals["a"].completion_tokens == 3
    assert [summary.outcome for summary in pool.activity.recent] == ["stop"]


@on_a_loop
async def test_a_load_that_fails_says_why_to_those_who_wait_and_in_its_status(new_pool):
    pool = new_pool()
    with pytest.raises(ModelLoadError, match="refuses to load"):
        await answer(await ask(pool, "refuse", "hi"))
    with pytest.raises(ModelLoadError, match=r"SIGABRT.*GGML_ASSERT"):
        await pool.load("abort")
    assert states(pool) == {"refuse": "failed", "abort": "failed"}
    assert "GGML_ASSERT" in pool.status("abort").reason


@on_a_loop
async def test_a_load_can_be_left_stopped_or_timed_out(new_pool):
    pool = new_pool()
    leaver, _ = await ask(pool, "gate", "hi")
    stayer = await ask(pool, "gate", "hi")
    leaver.cancel()
    assert leaver.summary.outcome == "cancelled"
    await asyncio.sleep(0.05)
    await pool.unload("gate")
    with pytest.raises(OverloadedError, match="was unloaded"):
        await answer(stayer)
    with pytest.raises(ModelLoadError, match="--load-timeout"):
        await new_pool(load_seconds=0.1).load("gate")


@on_a_loop
async def test_a_hang_fails_what_ran_and_the_restart_serves_what_was_unread(new_pool):
    pool = new_pool(hang_seconds=2)
    await asyncio.gather(pool.load("a"), pool.load("b"))
    hung = await ask(pool, "a", "[slow] [endless]")
    await hung[1].get()
    psutil.Process(pool.status("a").pid).suspend()
    unread = await ask(pool, "a", "<<second>>")
    assert await answer(await ask(pool, "b", "<<other>>")) == "other"
    with pytest.raises(ModelFailedError, match="--hang-timeout"):
        await answer(hung)
    assert await answer(unread) == "second"
    assert [pool.status(name).restarts for name in "ab"] == [1, 0]


@on_a_loop
async def test_a_request_that_kills_its_model_is_retried_once_with_a_growing_wait(new_pool, caplog):
    caplog.set_level("INFO", "foredraft.pool")
    pool = new_pool()
    with pytest.raises(ModelFailedError, match="GGML_ASSERT"):
        await answer(await ask(pool, "a", "[poison]"))
    with pytest.raises(ModelFailedError, match="ZeroDivisionError: a tangled string"):
        await answer(await ask(pool, "a", "[raise]"))
    await until(lambda: "in 0.04 s" in caplog.text)
    waits = [message.split()[-2] for message in caplog.messages if message.startswith("Restart")]
    assert waits == ["0.01", "0.02", "0.04"]


@on_a_loop
async def test_a_restart_that_cannot_load_says_why_and_tries_again(new_pool, tmp_path, small_model):
    link = tmp_path / "link.gguf"
    link.symlink_to(small_model)
    write_recipe(tmp_path / "recipes", "linked", link)
    pool = new_pool()
    pid = (await pool.load("linked")).pid
    link.unlink()
    psutil.Process(pid).kill()
    with pytest.raises(ModelLoadError, match=r"link\.gguf"):
        await answer(await ask(pool, "linked", "hi"))
    assert states(pool) == {"linked": "restarting"}
    link.symlink_to(small_model)
    await until(lambda: states(pool) == {"linked": "ready"})


@on_a_loop
async def test_settings_that_fail_to_load_leave_the_old_ones_serving(new_pool):
    pool = new_pool()
    old = (await pool.load("a")).recipe
    running = await ask(pool, "a", "[slow] <<one two three>>")
    replacing = asyncio.create_task(pool.replace(old.model_copy(update={"labels": ("refuse",)})))
    await until(lambda: states(pool) == {"a": "loading"})
    meanwhile = await ask(pool, "a", "<<meanwhile>>")
    with pytest.raises(ModelLoadError, match="refuses to load"):
        await replacing
    assert [await answer(running), await answer(meanwhile)] == ["one two three", "meanwhile"]
    assert (pool.status("a").state, pool.status("a").recipe) == ("ready", old)

    new = old.model_copy(update={"recipe_options": RecipeOptions(ctx_size=77)})
    assert (await pool.replace(new)).info.context_size == 77
    assert (await pool.open("a")).recipe == new


@on_a_loop
async def test_the_least_recently_used_idle_model_makes_room_and_a_busy_one_never(new_pool):
    pool = new_pool(max_loaded_models=2)
    await asyncio.gather(pool.load("a"), pool.load("b"))
    await answer(await ask(pool, "a", "hi"))
    await pool.load("c")
    assert states(pool) == {"a": "ready", "b": "unloaded", "c": "ready"}

    busy = [(await ask(pool, name, "[slow] [endless]"))[0] for name in "ac"]
    waiting = await ask(pool, "b", "<<at last>>")
    await until(lambda: pool.status("b").reason)
    assert "--max-loaded-models" in pool.status("b").reason
    busy[1].cancel()
    assert await answer(waiting) == "at last"
    assert states(pool) == {"a": "ready", "b": "ready", "c": "unloaded"}
