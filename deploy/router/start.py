"""Starts vllm-router before Foredraft replicas. It takes vllm-router's own arguments.

On /v1/responses, /v1/messages and every route that it does not know, the router replaces the
caller's key with its own. Any other key would so gain that key's rights and conversations, so the
router admits its own key alone. It can check a key only by asking a URL, which is served here.
"""

import hmac
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from vllm_router.launch_router import launch_router, parse_router_args

# Later arguments win over these.
DEFAULTS = [
    "--policy=cache_aware",
    # The router's own thresholds suit replicas that each run hundreds of requests at once.
    "--balance-abs-threshold=8",
    "--worker-startup-timeout-secs=3600",
    "--worker-startup-check-interval=1",
    "--health-check-interval-secs=2",
    "--health-failure-threshold=1",
    "--health-success-threshold=1",
    # A retry goes to the replica that holds the cache until its breaker opens.
    "--cb-failure-threshold=2",
    "--cb-success-threshold=1",
    "--cb-timeout-duration-secs=5",
    "--request-timeout-secs=3600",
    f"--max-payload-size={32 << 20}",
    "--log-level=warning",
]


def serve_key_check(key: str) -> str:
    """Returns a loopback URL that answers 200 to this key, and 401 to any other."""

    class KeyCheck(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            given = self.headers.get("Authorization", "").encode("latin-1")
            self.send_response(200 if hmac.compare_digest(given, f"Bearer {key}".encode()) else 401)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), KeyCheck) as server:
        # The router never releases Python's lock, so this takes a process, which ends with it.
        router_ended, router_runs = os.pipe()
        if os.fork() == 0:
            os.close(router_runs)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            os.read(router_ended, 1)
            os._exit(0)
        return f"http://127.0.0.1:{server.server_port}/"


def main() -> None:
    arguments = parse_router_args([*DEFAULTS, *sys.argv[1:]])
    arguments.api_key = os.environ.get("FOREDRAFT_API_KEY", "").split(",")[0].strip()
    if not arguments.api_key or not arguments.worker_urls:
        sys.exit("Set FOREDRAFT_API_KEY to a key of the replicas, and list them in --worker-urls.")
    arguments.api_key_validation_urls = [serve_key_check(arguments.api_key)]
    launch_router(arguments)


if __name__ == "__main__":
    main()
