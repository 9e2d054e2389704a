import json
from dataclasses import asdict

import pytest

from foredraft.catalog.catalog import Catalog
from foredraft.loading.engine import load_engine
from tests.support.rpc import GIB, rpc_servers
from tests.support.tiny_models import tiny_model, write_tiny_model


def test_plan_says_what_a_load_then_does(run, tmp_path):
    path = write_tiny_model(tmp_path, "qwen3moe")
    with rpc_servers(2 * GIB, 2 * GIB) as servers:
        given = {"--rpc": ",".join(servers), "-ts": "2,3", "-ncmoe": "1", "-c": "512", "-t": "1"}
        flags = [word for flag in given.items() for word in flag]
        status, table, _ = run("plan", path, *flags)
        planned = json.loads(run("plan", path, *flags, "--json")[1])
        catalog = Catalog()
        entry = catalog.resolve(str(path), [(flag, [value]) for flag, value in given.items()])
        engine = load_engine(catalog.locate(entry.recipe))
        engine.kv_cache.runner.close()
        engine.kv_cache.runner.model.close()
    assert status == 0
    assert [line.split()[:2] for line in table.splitlines()[1:4]] == [
        ["RPC0", "2"],
        ["RPC1", "3"],
        ["CPU", "0"],
    ]
    assert "Context: 512 tokens, as ctx_size sets\nExperts on the CPU: 1 of 4 layers" in table
    loaded = json.loads(json.dumps(asdict(engine.info.placement)))
    for placement in (planned, loaded):
        del placement["devices"][-1]["free_bytes"]
    assert planned == loaded


def test_plan_says_how_to_get_a_model_that_is_not_on_disk(run):
    status, _, error = run("plan", "qwen3-coder-next")
    assert (status, "foredraft pull qwen3-coder-next" in error) == (2, True)


def test_a_file_that_makes_llama_cpp_abort_ends_only_the_planning_process(run, tmp_path):
    model = tiny_model("gemma4")
    model.metadata["attention.shared_kv_layers"] = 3
    status, _, error = run("plan", model.write(tmp_path / "aborts.gguf"))
    assert status == 1
    assert "killed by SIGABRT" in error
    assert "GGML_ASSERT" in error


def test_plan_covers_embedding_models(run, embedding_model):
    planned = json.loads(run("plan", embedding_model, "--json")[1])
    assert (planned["context_size"], planned["layers"]) == (512, 7)
    size = embedding_model.stat().st_size
    assert planned["devices"][-1]["weight_bytes"] == pytest.approx(size, rel=0.05)
