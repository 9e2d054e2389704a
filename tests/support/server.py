"""Starts the real server in its own process, on a free loopback port and with a home of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

SCRIPTED_ENGINE = "tests.support.scripted_engine:load_scripted_engine"
PUPPET_ENGINE = "tests.support.puppet_engine:PuppetEngine"
PATIENCE = 180

_ROOT = Path(__file__).resolve().parents[2]


def wait_until(condition, what="the condition"):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.02)
    return value


def write_recipe(folder, name, model, *, options=None, **sections):
    """A recipe that is cheap to load and run. `sections` are its other top-level keys."""
    recipe = {
        "model_name": name,
        "checkpoints": {"main": str(model)},
        "recipe_options": {"threads": 1, "ctx_size": 1024, **(options or {})},
        **sections,
    }
    path = Path(folder) / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(recipe))
    return path


class Server:
    """`foredraft serve ARGUMENTS`, with the hub offline. As a context manager it starts and stops.

    Recipes in `home / "recipes"` are the user's own. It can be started again after `stop`.
    """

    def __init__(self, home, *arguments, engine=None, api_key=None, env=None, import_from=None):
        self.home = Path(home)
        self.api_key = api_key
        self.command = [sys.executable, "-m", "foredraft.cli.main", "serve", "--port", "0"]
        self.command += [str(argument) for argument in arguments]
        self.command += ["--engine-factory", engine] if engine else []
        self.command += ["--api-key", api_key] if api_key else []
        self.env = {name: text for name, text in os.environ.items() if "FOREDRAFT_" not in name}
        search_path = [_ROOT, import_from, os.getenv("PYTHONPATH")]
        self.env |= {
            "FOREDRAFT_HOME": str(self.home),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(self.home / "hub"),
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, search_path))),
            **(env or {}),
        }
        self.process = self.url = self.http = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def launch(self):
        """Starts the process and waits for nothing."""
        self.home.mkdir(parents=True, exist_ok=True)
        with (self.home / "server.log").open("w") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def start(self, *, ready=True):
        self.launch()
        try:
            self.url = self.wait_for_log(r"Listening on (http://[\w.]+:\d+)")[1]
            headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
            self.http = httpx.Client(
                base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False
            )
            if ready:
                self.wait_for_log("Ready: ")
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        if self.http is not None:
            self.http.close()
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    @property
    def log(self):
        return (self.home / "server.log").read_text()

    def wait_for_log(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not exited, f"The server exited:\n{self.log}"
            return match

        return wait_until(found, f"{pattern!r} in the log")

    def openai(self, api_key=None):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key or self.api_key or "unused",
            max_retries=0,
            timeout=PATIENCE,
        )

    def model_processes(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                found += [child] if child.name() == "foredraft-model" and child.cmdline() else []
        return found

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def serve_model(home, model, *arguments, name="small", options=None, sections=None, **server):
    """A `Server` for one GGUF, whose recipe is in the user's folder."""
    write_recipe(Path(home) / "recipes", name, model, options=options, **(sections or {}))
    return Server(home, name, *arguments, **server)


def stream_events(response):
    """The JSON of each `data:` line of a server-sent stream, up to `[DONE]`."""
    for line in response.iter_lines():
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))
