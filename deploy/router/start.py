"""Starts vllm-router before Foredraft replicas. It takes vllm-router's own arguments.

The router drops a caller's key on /v1/responses and /v1/messages, so it needs the replicas' key
itself. It must then check its callers, and its command line has no flag for that.
"""

import os
import sys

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


def main() -> None:
    arguments = parse_router_args([*DEFAULTS, *sys.argv[1:]])
    arguments.api_key = os.environ.get("FOREDRAFT_API_KEY", "").split(",")[0].strip()
    if not arguments.api_key or not arguments.worker_urls:
        sys.exit("Set FOREDRAFT_API_KEY to the replicas' key, and list them in --worker-urls.")
    # A caller's key is good if a replica accepts it.
    arguments.api_key_validation_urls = [f"{url}/v1/models" for url in arguments.worker_urls]
    launch_router(arguments)


if __name__ == "__main__":
    main()
