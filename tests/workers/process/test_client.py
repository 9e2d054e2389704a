import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.server import PUPPET_ENGINE, serve_model, wait_until
from tests.support.tiny_models import write_tiny_model


@pytest.mark.slow
def test_a_server_that_was_stopped_past_the_hang_timeout_keeps_its_model(tmp_path):
    model = write_tiny_model(tmp_path, "llama")
    body = {"prompt": "[slow] [endless]", "max_tokens": 100}
    with (
        serve_model(tmp_path, model, "--hang-timeout", "2", engine=PUPPET_ENGINE) as server,
        ThreadPoolExecutor(1) as client,
    ):
        reply = client.submit(server.http.post, "/v1/completions", json=body)
        wait_until(lambda: server.metric("foredraft_num_requests_running"))
        paused = [psutil.Process(server.process.pid), *server.model_processes()]
        for process in reversed(paused):
            process.suspend()
        time.sleep(3)
        for process in paused:
            process.resume()
            time.sleep(0.1)
        assert reply.result().json()["usage"]["completion_tokens"] == 100
        assert server.metric("foredraft_model_restarts_total") == 0
