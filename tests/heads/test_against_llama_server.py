"""The same files in llama.cpp's own server. Run with -s to see the counts."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.scripted_model import generate
from tests.support.server import wait_until
from tests.support.tiny_engines import fixed, load_tiny, tiny_request
from tests.support.tiny_models import tiny_prompt

BINARY = os.environ.get("FOREDRAFT_LLAMA_SERVER")
DRAFT_MAX, TOKENS = 3, 120

pytestmark = pytest.mark.skipif(not BINARY, reason="FOREDRAFT_LLAMA_SERVER is not set")


@contextmanager
def llama_server(log, main, head, kind):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [BINARY, "--model", main, *(["--spec-draft-model", head] if head else [])]
    command += f"--spec-type {kind} --spec-draft-n-max {DRAFT_MAX} --spec-draft-p-min 0".split()
    command += f"--host 127.0.0.1 --port {port} --threads 1 --parallel 1 --ctx-size 2048".split()
    with log.open("w") as output:
        process = subprocess.Popen([*command, "--flash-attn", "on"], stdout=output, stderr=output)

    def ready():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False
        ) as http:
            wait_until(ready, "llama-server")
            yield http
    finally:
        process.kill()
        process.wait()


def test_draft_and_acceptance_counts_match(pair, tmp_path):
    # The two servers round quantized products differently, which would change the text.
    files = pair.write(tmp_path, quantized=False)
    prompt = tiny_prompt(600)
    body = {"prompt": prompt, "n_predict": TOKENS, "temperature": 0, "return_tokens": True}
    with llama_server(tmp_path / "log", *files, pair.kind) as http:
        theirs = http.post("/completion", json=body).raise_for_status().json()
    request = tiny_request(prompt, fixed(pair.kind, DRAFT_MAX), max_tokens=TOKENS)
    engine = load_tiny(*files)
    ours = generate(engine, request)
    own = (ours.drafted.draft_tokens, ours.drafted.accepted_tokens)
    peer = (theirs["timings"]["draft_n"], theirs["timings"]["draft_n_accepted"])
    print(f"\n{pair.kind} on {pair.architecture}: ours {own}, llama-server {peer}")
    assert ours.ids == theirs["tokens"]
    if engine.info.rollback == "restore":
        # After a rejection llama-server spends a pass on the replay alone, so it drafts less often.
        assert own[1] >= 0.9 * peer[1] > 0
    else:
        assert own == peer
