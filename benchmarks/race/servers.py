"""Starts Foredraft, or a peer at one of its settings, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import httpx

from foredraft.bench.child_server import child_server
from foredraft.bench.client import Server
from foredraft.contracts.errors import BenchError

OURS = "foredraft"
# The settings that were the fastest on some workload. A name starts with its program's.
PLAIN = {
    "ik": "-rtr",
    "llama-server": "-fa on",
    "llama-server nofa": "-fa off",
}
SPECULATING = {
    "ik suffix": "-rtr --spec-type suffix:n_max=15,n_min=1,suffix_min_match_len=3",
    "ik ngram": "-rtr --spec-type ngram-simple:n_max=7,ngram_size_n=4,ngram_size_m=7",
    "llama-server ngram-short-nofa": "-fa off --spec-type ngram-simple "
    "--spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
    "llama-server ngram-mod-nofa": "-fa off --spec-type ngram-mod",
}
DRAFTING = {
    "ik draft": "-rtr --spec-type draft:n_max=3,p_min=0.5",
    "llama-server draft-nofa": "-fa off --spec-type draft-simple --spec-draft-n-max 7 "
    "--spec-draft-p-min 0.75",
}
# ik_llama.cpp takes a shorter draft's length from each request, and llama-server does not.
MTP = {
    "ik mtp": "-rtr --spec-type mtp:n_max=4,p_min=0.0",
    **{
        f"llama-server mtp-{length}": f"-fa on --spec-type draft-mtp --spec-draft-n-max {length}"
        for length in (1, 2, 3)
    },
}
PEERS = PLAIN | SPECULATING | DRAFTING | MTP
# A hybrid model resumes only at a checkpoint. llama-server puts one a batch before a prompt's end.
_CHECKPOINTS = "--ctx-checkpoints 128 --cache-ram -1"
CACHING = {
    "ik checkpoints": f"-rtr {_CHECKPOINTS} --ctx-checkpoints-interval 256 -b 512",
    "llama-server": PLAIN["llama-server"],
    "llama-server checkpoints": f"-fa on {_CHECKPOINTS} --checkpoint-min-step 0",
    "llama-server one-slot": f"-fa on {_CHECKPOINTS} --checkpoint-min-step 0 -np 1",
    "llama-server checkpoints-nofa": f"-fa off {_CHECKPOINTS} --checkpoint-min-step 0",
}
# Each new client would read the certificates, within a peer's time to start.
_TLS = httpx.create_ssl_context()
_PROBE = httpx.Client(trust_env=False, verify=_TLS)


def program_of(name, options):
    return options.ik if name.startswith("ik") else options.llama_server


@contextlib.contextmanager
def foredraft(model, options, *, draft=None, spec_type="auto", flags=(), **recipe_options):
    recipe = {
        "checkpoint": str(Path(model).resolve()),
        "recipe_options": {"threads": options.threads, **recipe_options},
        "speculative_config": {"spec_type": spec_type, "draft_model": draft and str(draft)},
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "raced.json")
        file.write_text(json.dumps(recipe))
        # An empty home holds no cached prefix or learned file from an earlier race.
        with (
            patch.dict(os.environ, FOREDRAFT_HOME=folder),
            child_server(str(file), flags=flags) as server,
        ):
            yield server


@contextlib.contextmanager
def peer(name, model, options, *flags):
    program = program_of(name, options)
    if program is None:
        raise BenchError(f"{name!r} needs --{name.split()[0]}.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", port, "-t", options.threads]
    # Without these, ik_llama.cpp uses a template of its own and leaves a log in the current folder.
    command += ["--jinja", "--log-disable", *(PEERS | CACHING)[name].split(), *flags]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise BenchError(f"{name} exited with status {process.returncode}.")
                time.sleep(0.01)
            yield Server.at(f"http://127.0.0.1:{port}")
        finally:
            process.terminate()


def _is_healthy(port):
    with contextlib.suppress(httpx.TransportError):
        return _PROBE.get(f"http://127.0.0.1:{port}/health").is_success
    return False


def http_client(server):
    headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
    return httpx.Client(
        base_url=server.url, headers=headers, timeout=1800, trust_env=False, verify=_TLS
    )
