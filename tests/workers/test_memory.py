"""Swapping by memory: real engines under a budget, and simulated devices without one."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.placement import DeviceUse, Placement
from foredraft.workers import eviction, settings
from tests.support.server import PUPPET_ENGINE, Server, write_recipe
from tests.support.tiny_models import write_tiny_model
from tests.workers.pools import on_a_loop, states

GB = 1 << 30
PLAIN = {"speculative_config": {"spec_type": "none"}}


def planned(server, name):
    devices = server.http.post("/v1/plan", json={"model_name": name}).json()["devices"]
    parts = ("weight", "expert", "cache", "compute", "draft")
    return sum(device[f"{part}_bytes"] for device in devices for part in parts)


@pytest.mark.slow
def test_five_models_share_a_budget_that_holds_two_and_the_pinned_one_stays(tmp_path):
    names = ["pinned", "b", "c", "d", "e"]
    for index, name in enumerate([*names, "huge"]):
        options = {"ctx_size": 131072 if name == "huge" else 8192 + 1024 * index}
        model = write_tiny_model(tmp_path, "llama", seed=index)
        write_recipe(tmp_path / "recipes", name, model, options=options, pinned=not index, **PLAIN)
    with Server(tmp_path, "pinned") as server:
        sizes = {name: planned(server, name) for name in names}
    budget = -(-(sizes["pinned"] + sizes["e"]) >> 20)
    assert len(set(sizes.values())) == 5
    assert sizes["pinned"] + sizes["b"] + sizes["c"] > budget << 20

    def ask(name):
        body = {"model": name, "prompt": "hi", "max_tokens": 20, "stream": name in "bd"}
        return server.http.post("/v1/completions", json=body)

    def watch():
        while not done.wait(0.02):
            models = server.http.get("/v1/stats").json()["models"]
            seen.append({each["model_name"] for each in models if each["pid"]})
            assert sum(each["memory_bytes"] for each in models) <= budget << 20
            assert len(server.model_processes()) <= 2

    arguments = ("pinned", "--memory-budget-mb", budget, "--max-loaded-models", 9)
    done, seen = threading.Event(), []
    with Server(tmp_path, *arguments) as server, ThreadPoolExecutor(7) as threads:
        pid = server.model_processes()[0].pid
        watching = threads.submit(watch)
        try:
            replies = list(threads.map(ask, random.Random(0).sample(names * 3, 15)))
            refused = ask("huge")
        finally:
            done.set()
        watching.result()
        assert [each.status_code for each in replies] == [200] * 15
        assert not any('"error"' in each.text for each in replies)
        assert "--memory-budget-mb leaves it" in refused.text
        assert "'pinned' is pinned" in refused.text
        assert set().union(*seen) == set(names)
        assert max(sum(map(sizes.get, loaded)) for loaded in seen) <= budget << 20
        stats = server.http.get("/v1/stats").json()
        assert stats["memory"]["budget_bytes"] == budget << 20
        assert [each["pid"] for each in stats["models"] if each["pinned"]] == [pid]
        evictions = server.metric("foredraft_model_evictions_total")
        assert server.metric("foredraft_model_loads_total") - 2 == evictions >= 3
        assert server.metric("foredraft_model_load_seconds", model_name="e") > 0
        assert server.metric("foredraft_build_info") == 1


@pytest.fixture
def simulated(monkeypatch, tmp_path, small_model):
    """Gives a recipe a plan, on a machine with 32 GB of memory and a GPU of 8."""
    plans = {}
    monkeypatch.setattr(eviction, "plan_model", lambda spec, _: plans[spec.recipe.model_name])
    monkeypatch.setattr(settings, "DEFAULT_ENGINE_FACTORY", PUPPET_ENGINE)
    monkeypatch.setattr(settings, "POOLING_ENGINE_FACTORY", PUPPET_ENGINE)
    # A puppet has no placement of its own, so even the first must be planned.
    monkeypatch.setattr(eviction.ModelSlots, "_needs_plan", lambda *_: True)

    def add(name, host, gpu=0, cache=0, context=1024, task="generate", **sections):
        options = {"task": task, "ctx_size": None if cache else context}
        write_recipe(tmp_path / "recipes", name, small_model, options=options, **sections)
        devices = (
            DeviceUse("GPU0", "", "gpu", 8 * GB, 8 * GB, False, 0, gpu * GB, 0, 0, 0, 0),
            DeviceUse("CPU", "", "cpu", 32 * GB, 32 * GB, False, 0, host * GB, 0, cache * GB, 0, 0),
        )
        plans[name] = Placement(context, context, 1, 0, 0, 0, True, False, None, devices[not gpu :])

    return add


async def loaded_after(pool, names):
    for name in names:
        await pool.load(name)
    return "".join(sorted(name for name, state in states(pool).items() if state == "ready"))


@on_a_loop
async def test_only_the_models_on_a_full_device_make_room(new_pool, simulated):
    simulated("a", host=10)
    simulated("b", host=4, gpu=7)
    simulated("c", host=1, gpu=3)
    simulated("d", host=25)
    pool = new_pool(max_loaded_models=9)
    assert await loaded_after(pool, "abc") == "ac"
    assert await loaded_after(pool, "d") == "cd"


@on_a_loop
async def test_models_named_together_and_embedding_models_share_the_gpu(new_pool, simulated):
    simulated("a", host=4, gpu=7)
    simulated("b", host=1, gpu=3)
    simulated("e", host=1, gpu=1, task="embed")
    assert await loaded_after(new_pool("a", "b"), "abe") == "abe"


@on_a_loop
async def test_a_context_that_only_fills_free_memory_unloads_nothing(new_pool, simulated):
    simulated("a", host=15)
    simulated("b", host=4, cache=16, context=1 << 20)
    assert await loaded_after(new_pool(), "ab") == "ab"


@on_a_loop
async def test_a_model_named_at_startup_goes_last_and_a_pinned_one_never(new_pool, simulated):
    for name in "abc":
        simulated(name, host=1)
    assert await loaded_after(new_pool("a"), "abc") == "ac"
    simulated("p", host=1, pinned=True)
    pool = new_pool(max_loaded_models=1)
    with pytest.raises(ModelLoadError, match=r"'p' is pinned.*--max-loaded-models"):
        await loaded_after(pool, "pa")
    await pool.replace((await pool.recipe("p")).model_copy(update={"pinned": False}))
    assert await loaded_after(pool, "a") == "a"
    assert pool.activity.totals["p"].loads == 1


@on_a_loop
async def test_saved_conversations_get_what_the_budget_leaves(new_pool, simulated):
    simulated("a", host=2)
    simulated("b", host=4)
    pool, limits = new_pool(memory_budget=10 * GB), []
    await pool.load("a")
    pool._supervisors["a"].limit_cache = limits.append
    await pool.load("b")
    await pool.unload("b")
    assert limits == [2 * GB, 2 * GB, 8 * GB]
