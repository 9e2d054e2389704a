"""What a real server finds on the disk, and leaves there."""

import os
import time

import pytest

from tests.loading.test_cache_identity import long_rope, write_tq2_0
from tests.support.server import Server, serve_model, write_recipe
from tests.support.tiny_models import tiny_model, tiny_prompt, write_tiny_model

pytestmark = pytest.mark.slow


def complete(server, prompt, model="small", **fields):
    body = {"model": model, "prompt": list(prompt), "max_tokens": 40, "temperature": 0}
    reply = server.http.post("/v1/completions", json=body | {"logprobs": 1} | fields)
    assert reply.is_success, reply.text
    return reply.json()


@pytest.mark.parametrize("case", ["LongRoPE", "TQ2_0"])
def test_a_restart_that_changes_the_arithmetic_answers_as_a_cold_run_does(tmp_path, case):
    if case == "LongRoPE":
        model = long_rope(tiny_model("llama")).write(tmp_path / "model.gguf")
        before, after = {"ctx_size": 4096}, {"ctx_size": 32768}
    else:
        model, before, after = write_tq2_0(tmp_path), {}, {"batch_invariant": True}
    prompts = [tiny_prompt(300, seed=seed) for seed in range(5)]
    with serve_model(tmp_path / "home", model, options=before) as server:
        for prompt in prompts:
            complete(server, prompt)
    assert list(server.home.rglob("*.kv"))
    with serve_model(server.home, model, options=after) as server:
        for prompt in prompts:
            warm, cold = complete(server, prompt), complete(server, prompt, cache_prompt=False)
            assert warm["timings"]["cache_n"] < 8
            assert warm["choices"] == cold["choices"]


def test_models_share_one_budget_in_a_linked_folder_whose_other_files_stay(tmp_path):
    home, shared = tmp_path / "home", tmp_path / "shared"
    photo = shared / "photos" / "cat.jpg"
    photo.parent.mkdir(parents=True)
    photo.write_bytes(b"a cat")
    for path in (photo, photo.parent):
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    for number in range(4):
        (folder := tmp_path / str(number)).mkdir()
        model = write_tiny_model(folder, "llama", seed=number)
        write_recipe(home / "recipes", f"m{number}", model, options={"cache_disk_mb": 1})
    (home / "kv-cache").symlink_to(shared)
    with Server(home, "m0") as server:
        for number in range(4):
            for seed in range(3):
                complete(server, tiny_prompt(300, seed=seed), f"m{number}")
    sizes = [path.stat().st_size for path in shared.rglob("*") if path.is_file()]
    assert 1 << 19 < sum(sizes) <= 1 << 20
    assert photo.read_bytes() == b"a cat"
    assert "all models' caches together keep to 1 MiB" in server.log
