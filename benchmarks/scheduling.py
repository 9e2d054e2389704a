"""How long a short request waits behind a long prompt, and behind another key's 64 choices.

    python -m benchmarks.scheduling MODEL.gguf|llama|gemma3|qwen35 [--tokens 4000]

The names are generated models. Times are the client's, and the median of the rounds.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.server import serve_model
from tests.support.tiny_models import ARCHITECTURES, write_tiny_model

HISTORY_TOKENS, TURN_TOKENS = 200, 20


def tokens(count):
    return random.choices(range(40, 250), k=count)


def complete(server, prompt, key="a", **fields):
    """The seconds that it took, and the reply's timings."""
    body = {"prompt": prompt, "max_tokens": 1, "ignore_eos": True, **fields}
    began = time.perf_counter()
    reply = server.http.post(
        "/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"}
    )
    return time.perf_counter() - began, reply.raise_for_status().json()["timings"]


def one_round(server, length, pool):
    # So that each of the two timed long prompts has to swap another out.
    complete(server, tokens(length))
    history = tokens(HISTORY_TOKENS)
    complete(server, history)
    history += tokens(TURN_TOKENS)
    yield "short turn, alone", complete(server, history)[0]
    alone, _ = complete(server, tokens(length))
    yield "long prompt, alone", alone
    long = pool.submit(complete, server, tokens(length))
    time.sleep(alone * random.uniform(0.2, 0.5))
    seconds, timings = complete(server, history + tokens(TURN_TOKENS))
    yield "short turn, behind the long prompt", seconds
    yield "  its queue_ms", timings["queue_ms"] / 1000
    yield "  its prompt_ms", timings["prompt_ms"] / 1000
    yield "long prompt, interrupted", long.result()[0]
    many = pool.submit(complete, server, tokens(8), n=64, max_tokens=8)
    time.sleep(0.1)
    yield "one token, behind another key's 64 choices", complete(server, tokens(8), key="b")[0]
    yield "  the 64 choices", many.result()[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000, help="of the long prompt")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, seconds = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        model = arguments.model
        if model in ARCHITECTURES:
            model = write_tiny_model(Path(folder), model)
        options = {"threads": None, "ctx_size": arguments.tokens + 2048}
        with serve_model(folder, model, "--api-key", "a,b", options=options) as server:
            for _ in range(arguments.rounds):
                for name, value in one_round(server, arguments.tokens, pool):
                    seconds[name].append(value)
    for name, values in seconds.items():
        spread = f"{min(values):.3f} to {max(values):.3f}"
        print(f"{name:45} {statistics.median(values):7.3f} s  ({spread})")


if __name__ == "__main__":
    main()
