import subprocess

import pytest

from foredraft.bench.child_server import child_server
from tests.support.tiny_models import tiny_prompt, write_tiny_model


@pytest.mark.slow
def test_the_next_run_finds_the_last_conversation_though_terminating_kills(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)
    monkeypatch.setenv("FOREDRAFT_HOME", str(tmp_path / "home"))
    model, cached = str(write_tiny_model(tmp_path, "llama")), []
    for _ in range(2):
        with child_server(model, detached=True) as server:
            body = {"model": server.first_model(), "prompt": tiny_prompt(1100), "max_tokens": 1}
            usage = server.post("/completions", body)["usage"]
        cached.append(usage["prompt_tokens_details"]["cached_tokens"])
    assert (tmp_path / "home/private-server.key").stat().st_mode & 0o077 == 0
    assert cached[0] == 0
    assert cached[1] > 1000
