"""A server that is started with no model, on a machine that has other programs' models."""

import os
import shutil
import socket
import subprocess

import pytest

from tests.catalog.stores import fingerprint, ollama_model, put
from tests.support.server import Server, wait_until

QUESTION = [{"role": "user", "content": "Count from 1 to 9, with commas."}]
MODELFILE = """FROM {model}
SYSTEM You are a parrot.
PARAMETER stop 9
PARAMETER temperature 0
PARAMETER num_ctx 256
"""


def laid_out_by_hand(user, model):
    params = {"stop": ["9"], "temperature": 0, "num_ctx": 256}
    layers = {"model": model, "system": b"You are a parrot.", "params": params}
    ollama_model(user, "registry.ollama.ai/library/parrot/latest", **layers)


def written_by_ollama(user, model):
    if not (ollama := shutil.which("ollama")):
        pytest.skip("ollama is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"HOME": str(user), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    modelfile = put(user / "Modelfile", MODELFILE.format(model=model).encode())
    quiet = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([ollama, "serve"], **quiet) as process:
        try:
            wait_until(lambda: subprocess.call([ollama, "list"], **quiet) == 0)
            subprocess.check_call([ollama, "create", "parrot", "-f", modelfile], **quiet)
        finally:
            process.terminate()


@pytest.mark.parametrize(
    "write_store", [laid_out_by_hand, pytest.param(written_by_ollama, marks=pytest.mark.slow)]
)
def test_they_are_served_with_their_settings_and_never_written_to(
    tmp_path, small_model, write_store
):
    user = tmp_path / "user"
    write_store(user, small_model)
    studio = put(user / ".lmstudio/models/pub/Smol-GGUF/smol-Q4_0.gguf", small_model)
    os.utime(studio, (1, 1))
    before = fingerprint(user)
    env = {"HOME": str(user), "OLLAMA_MODELS": str(user / ".ollama/models")}
    with Server(tmp_path / "home", "-t", "1", "-c", "256", env=env) as server:
        client = server.openai()

        def say(model, **fields):
            fields = {"max_tokens": 30, "messages": QUESTION, "temperature": 0, **fields}
            return client.chat.completions.create(model=model, **fields).choices[0].message.content

        def prompt(messages):
            body = {"model": "parrot", "messages": messages}
            return server.http.post("/apply-template", json=body).json()["prompt"]

        assert {model.id for model in client.models.list()} == {"parrot:latest", "smol"}
        assert "You are a parrot." in prompt(QUESTION)
        assert "parrot" not in prompt([{"role": "system", "content": "Be brief."}, *QUESTION])
        whole = say("parrot", stop=["never"])
        assert "9" in whole
        assert say("default") == whole.partition("9")[0]
        assert say("smol")
        for name in ("parrot", "smol"):
            deleted = server.http.post("/v1/delete", json={"model_name": name}).json()
            assert (deleted["deleted"], deleted["hidden"]) == ([], True)
        assert client.models.list().data == []
        server.http.post("/v1/pull", json={"model_name": "smol"}).raise_for_status()
        assert [model.id for model in client.models.list()] == ["smol"]
    assert fingerprint(user) == before
