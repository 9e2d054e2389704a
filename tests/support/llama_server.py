"""llama.cpp's own server, as a peer to compare with."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.server import PATIENCE, wait_until

BINARY = os.environ.get("FOREDRAFT_LLAMA_SERVER")

needs_llama_server = pytest.mark.skipif(not BINARY, reason="FOREDRAFT_LLAMA_SERVER is not set")


@contextmanager
def llama_server(log, model, *flags):
    """Yields an HTTP client for it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [BINARY, "-m", model, "--host", "127.0.0.1", "--port", port, "-t", 1, *flags]
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False
        ) as http,
    ):

        def ready():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        try:
            wait_until(ready, "llama-server")
            yield http
        finally:
            process.kill()
