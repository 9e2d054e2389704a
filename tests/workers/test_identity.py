"""A model's tokenizer and its weights come from one file, whatever happens to that file's name."""

import shutil

import psutil
import pytest

from tests.support.server import serve_model, wait_until
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("identity")
    path = shutil.copy(write_tiny_model(home, "llama"), home / "model.gguf")
    with serve_model(home, path, options={"batch_invariant": True}) as server:
        yield server, path


def complete(server):
    body = {"prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 12, "temperature": 0}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


def text(server):
    return complete(server)["choices"][0]["text"]


def rename_over(path, source):
    shutil.copy(source, path.with_suffix(".new")).replace(path)


@pytest.mark.slow
def test_each_way_of_changing_the_file_keeps_tokenizer_and_weights_together(served, small_model):
    server, path = served
    tiny = server.home / "tiny-llama-0.gguf"
    first = text(server)

    rename_over(path, small_model)
    assert text(server) == first
    (process,) = server.model_processes()
    process.kill()
    wait_until(lambda: not psutil.pid_exists(process.pid))
    assert "7, 8, 9" in text(server)

    rename_over(path, tiny)
    server.http.post("/v1/load", json={"model_name": "small"}).raise_for_status()
    assert text(server) == first

    shutil.copyfile(small_model, path)
    assert "7, 8, 9" in text(server)
