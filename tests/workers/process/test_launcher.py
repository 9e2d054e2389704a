import psutil
import pytest

from tests.support.server import serve_model, wait_until
from tests.support.tiny_models import write_tiny_model

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


@pytest.mark.slow
def test_a_second_load_starts_no_process_and_does_without_a_spare_that_died(tmp_path):
    with serve_model(tmp_path, write_tiny_model(tmp_path, "llama")) as server:
        assert server.http.post("/v1/chat/completions", json=CHAT).status_code == 200
        server.http.post("/v1/unload", json={})
        before = descendants(server)
        assert server.model_processes() == []
        assert server.http.post("/v1/chat/completions", json=CHAT).status_code == 200
        assert set(descendants(server)) == set(before)

        server.http.post("/v1/unload", json={})
        (spare,) = [each for each in descendants(server) if each.cmdline()[-1:] == ["model"]]
        spare.kill()
        wait_until(lambda: spare.status() == psutil.STATUS_ZOMBIE)
        assert server.http.post("/v1/chat/completions", json=CHAT).status_code == 200
        server.http.post("/v1/unload", json={})
        left = descendants(server)
    wait_until(lambda: not any(map(is_alive, left)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
