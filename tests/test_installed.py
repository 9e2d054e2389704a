"""Foredraft as pip installs it, away from the checkout. It borrows this environment's libraries."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import ollama
import pytest

from tests.catalog.stores import fingerprint, ollama_model, put
from tests.support.server import Server

ROOT = Path(__file__).parent.parent
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")


def pip(*arguments):
    # Compiling the kernels takes minutes, and has tests of its own.
    variables = os.environ | {"HATCH_BUILD_NO_HOOKS": "true", "PIP_NO_CACHE_DIR": "1"}
    subprocess.check_call([sys.executable, "-m", "pip", *arguments, *OFFLINE], env=variables)


def wheel(folder):
    pip("wheel", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    """It has what is committed, so a file that git ignores is missed."""
    if not (ROOT / ".git").exists():
        pytest.skip("This is no git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_serves_the_models_on_disk(source, tmp_path, small_model, monkeypatch):
    prefix, user = tmp_path / "venv", tmp_path / "user"
    venv.create(prefix, symlinks=sys.platform != "win32")
    paths = sysconfig.get_paths("venv", {"base": prefix, "platbase": prefix})
    # The .pth files in a borrowed folder are not read, so the editable install stays out.
    put(Path(paths["purelib"], "borrowed.pth"), "\n".join(site.getsitepackages()).encode())
    pip("--python", prefix, "install", "--ignore-installed", "--no-compile", source(tmp_path))
    ollama_model(user, "registry.ollama.ai/library/m/latest", model=small_model)
    before = fingerprint(user)
    monkeypatch.chdir(tmp_path)
    variables = {"HOME": str(user), "OLLAMA_MODELS": str(user / ".ollama/models"), "PYTHONPATH": ""}
    program = Path(paths["scripts"], "foredraft")
    server = Server(tmp_path / "home", env=variables)
    server.command = [program, "serve", "--port", "0", "-t", "1", "-c", "256", "--temp", "0"]

    def run(*words):
        found = server.env | {"FOREDRAFT_PORT": server.url.rpartition(":")[2]}
        return subprocess.check_output([program, *words], env=found, text=True)

    with server:
        client = ollama.Client(server.url, trust_env=False)
        client.copy("m", "mine")
        assert {each.model for each in client.list().models} == {"m:latest", "mine"}
        assert "Paris" in run("run", "mine", "What is the capital of France?")
        assert "smollm2-135m" in run("list")
        assert str(prefix) in run("service", "print")
        assert "<html" in server.http.get("/").text
        (process,) = server.model_processes()
        assert str(ROOT / "server") not in process.environ()["PYTHONPATH"]
    assert fingerprint(user) == before
