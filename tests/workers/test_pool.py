import asyncio
import errno
import json
import socket

import psutil
import pytest

from foredraft.contracts.errors import (
    ModelFailedError,
    ModelLoadError,
    OverloadedError,
    UnknownModelError,
)
from foredraft.contracts.recipe import RecipeOptions, SamplingConfig, SpeculativeConfig
from foredraft.platform import processes
from foredraft.workers.stats import Caller
from tests.support.server import write_recipe
from tests.workers.pools import answer, ask, on_a_loop, states, until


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
    assert pool.activity.totals["a"].stats.completion_tokens == 3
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
async def test_served_models_that_go_during_their_load_or_before_it_are_passed_over(new_pool):
    pool = new_pool("gate", "b", "c")
    starting = asyncio.create_task(pool.load_served())
    await until(lambda: states(pool) == {"gate": "loading"})
    await pool.unload("b")
    await pool.forget("gate")
    await starting
    assert states(pool) == {"c": "ready"}


@on_a_loop
async def test_a_model_comes_back_after_a_shortage_of_file_descriptors(new_pool, monkeypatch):
    def short():
        raise OSError(errno.EMFILE, "Too many open files")

    pool = new_pool()
    await pool.load("a")
    with monkeypatch.context() as patch:
        patch.setattr(processes, "socket_pair", short)
        with pytest.raises(ModelLoadError, match="Too many open files"):
            await pool.load("b")
        psutil.Process(pool.status("a").pid).kill()
        await until(lambda: "Too many open files" in str(pool.status("a").reason))
    await until(lambda: pool.status("a").state == "ready")
    assert await answer(await ask(pool, "b", "<<back>>")) == "back"


@on_a_loop
async def test_a_load_can_be_left_stopped_or_timed_out(new_pool):
    pool = new_pool()
    leaver, _ = await ask(pool, "gate", "hi")
    stayer = await ask(pool, "gate", "hi")
    pool.abort(leaver)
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
async def test_settings_that_cannot_load_are_refused_before_the_process_is_touched(new_pool):
    pool = new_pool()
    before = await pool.load("a")
    with pytest.raises(ModelLoadError, match=r"^The puppet is unfit\.$"):
        await pool.replace(before.recipe.model_copy(update={"labels": ("unfit",)}))
    assert pool.status("a").pid == before.pid


@on_a_loop
async def test_sampling_and_draft_bounds_apply_without_a_reload(new_pool):
    pool = new_pool()
    before = await pool.load("a")
    changes = {
        "sampling": SamplingConfig(temperature=0.25),
        "speculative_config": SpeculativeConfig(draft_min=2, draft_max=48),
    }
    assert (await pool.replace(before.recipe.model_copy(update=changes))).pid == before.pid
    assert (await pool.open("a")).recipe.sampling.temperature == 0.25
    seen = json.loads(await answer(await ask(pool, "a", "[describe]")))["speculation"]
    assert (seen["draft_min"], seen["draft_max"]) == (2, 48)

    off = {"speculative_config": SpeculativeConfig(spec_type="none")}
    assert (await pool.replace(before.recipe.model_copy(update=off))).pid != before.pid


@on_a_loop
async def test_an_idle_model_is_unloaded_and_wakes_with_its_settings(new_pool, tmp_path):
    pool = new_pool()
    options = RecipeOptions(ctx_size=77, idle_unload_seconds=0.2)
    await pool.replace((await pool.recipe("a")).model_copy(update={"recipe_options": options}))
    words = "word " * 30
    assert await answer(await ask(pool, "a", f"[slow] <<{words}>>")) == words
    await until(lambda: states(pool) == {"a": "unloaded"})
    assert (await pool.load("a")).info.context_size == 77
    await until(lambda: states(pool) == {"a": "unloaded"})
    (tmp_path / "recipes" / "a.json").touch()
    assert (await pool.recipe("a")).recipe_options.ctx_size == 1024


@on_a_loop
async def test_a_process_exits_by_itself_and_is_killed_only_past_its_time(new_pool, caplog):
    pool = new_pool()
    await pool.load("a")
    process = pool._supervisors["a"]._process._child._popen
    running = await ask(pool, "a", "[slow] [endless]")
    await running[1].get()
    await pool.close()
    assert (process.returncode, type(running[0].error)) == (0, OverloadedError)

    pool = new_pool(flush_seconds=0.3)
    psutil.Process((await pool.load("a")).pid).suspend()
    await pool.unload("a")
    assert "--flush-timeout" in caplog.text


@on_a_loop
async def test_a_trial_changes_no_status_and_a_forgotten_model_leaves_none(new_pool):
    pool = new_pool()
    with pytest.raises(ModelLoadError, match="refuses to load"):
        await pool.trial(await pool.recipe("refuse"))
    await pool.trial(await pool.recipe("a"))
    assert states(pool) == {}
    await pool.load("a")
    await pool.forget("a")
    assert (states(pool), pool.activity.totals) == ({}, {})


@on_a_loop
async def test_an_alias_reaches_the_loaded_model_and_the_wildcard_only_answers_requests(
    new_pool, tmp_path, small_model
):
    write_recipe(tmp_path / "recipes", "a", small_model, aliases=["other", "*"])
    pool = new_pool()
    assert await answer(await ask(pool, "gpt-9", "<<me>>")) == "me"
    assert await pool.open("other") is await pool.open("a")
    with pytest.raises(UnknownModelError):
        await pool.load("gpt-9")
    assert states(pool) == {"a": "ready"}


@on_a_loop
async def test_keep_alive_replaces_the_idle_time_until_the_model_is_unloaded(new_pool):
    pool = new_pool()
    running = await ask(pool, "a", "[slow] <<one two three four five six>>")
    pool.keep_alive("a", 0)
    assert (await answer(running)).endswith("six")
    await until(lambda: states(pool) == {"a": "unloaded"})
    assert (await pool.load("a")).expires_at is None
    pool.keep_alive("a", 600)
    assert pool.status("a").expires_at == pool.status("a").last_used + 600


@on_a_loop
async def test_a_key_that_fills_its_queue_shuts_no_other_out(new_pool):
    pool, greedy = new_pool(max_queue=1), Caller("greedy", is_admin=True)
    await ask(pool, "a", "[slow] [endless]", greedy)
    with pytest.raises(OverloadedError, match="--max-queue"):
        await ask(pool, "a", "hi", greedy)
    assert await answer(await ask(pool, "a", "<<in>>", Caller("other", is_admin=False))) == "in"


def test_a_process_starts_and_stops_as_on_windows(new_pool, monkeypatch):
    """There the event loop is asyncio's own, and a socket pair is a TCP connection."""

    def tcp_pair():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return socket.create_connection(listener.getsockname()), listener.accept()[0]

    async def main():
        monkeypatch.setattr(socket, "socketpair", tcp_pair)
        pool = new_pool()
        assert await answer(await ask(pool, "a", "<<over TCP>>")) == "over TCP"
        pid = pool.status("a").pid
        await pool.close()
        assert not psutil.pid_exists(pid)

    asyncio.run(main())
