"""Counts the experts that a long prompt uploads to a simulated GPU, beside llama-server.

    python -m benchmarks.uploads MODEL [--llama-server PATH] [--tokens 12000] [--mtp]

Nothing runs on a GPU. The card is tests/support/simulated_gpu.py with its arithmetic skipped, so
tokens pick their experts at random. The seconds are those of its stated rates plus the host's real
work. All experts are on the CPU, and neither server keeps a cache of them.

The exit status is 1 if Foredraft uploads more than llama-server
does at -ub 4096, or more than twice that while another request decodes.
"""

import argparse
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.race.servers import OURS, foredraft, http_client, peer
from tests.support.simulated_gpu import MID_RANGE_CARD, gpu_for_children

CONTEXT, PEER = 32768, "llama-server"
# Each case may upload this many times what llama-server does in another.
TARGETS = (("alone", 1, "alone"), ("as a chat", 1, "as a chat"), ("beside a reply", 2, "alone"))
WORDS = [f" {word}" for word in "the of and to in is that for it with as on be at by".split()]  # noqa: SIM905


def start(name, options):
    if name == OURS:
        flags = ["--spec-type", "auto" if options.mtp else "none"]
        settings = {"cpu_moe_layers": "all", "expert_cache_mb": 0, "ctx_size": CONTEXT}
        return foredraft(options.model, options, flags=flags, **settings)
    flags = f"-dev SIM0 -ngl 999 -cmoe -b 4096 -ub 4096 -c {CONTEXT} -lm none".split()
    return peer(name, options.model, options, *flags, *["--spec-type", "draft-mtp"] * options.mtp)


def text(tokens):
    return "".join(random.choices(WORDS, k=tokens))


def answer(http, tokens, *, chat=False):
    """Returns the seconds until the one token of the answer."""
    path, body = "completions", {"prompt": text(tokens)}
    if chat:
        parts = {"system": tokens - tokens // 12, "user": tokens // 12}
        messages = [{"role": role, "content": text(size)} for role, size in parts.items()]
        path, body = "chat/completions", {"messages": messages}
    started = time.perf_counter()
    http.post(path, json={"max_tokens": 1, **body}).raise_for_status()
    return time.perf_counter() - started


@contextmanager
def replying(http):
    """Another request decodes for as long as this lasts."""
    body = {"prompt": text(8), "max_tokens": CONTEXT // 2, "ignore_eos": True, "stream": True}
    has_begun, is_over = threading.Event(), threading.Event()

    def read():
        with http.stream("POST", "completions", json=body) as response:
            has_begun.set()
            response.raise_for_status()
            assert any(is_over.is_set() for _ in response.iter_lines()), "the reply ended early"

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        has_begun.wait()
        time.sleep(1)
        try:
            yield
        finally:
            is_over.set()
        reading.result()


def measure(http, card, tokens):
    """Yields each case with its counts and seconds."""
    answer(http, 8)
    for case in ("alone", "as a chat"):
        card.take_counts()
        seconds = answer(http, tokens, chat=case == "as a chat")
        yield case, card.take_counts(), seconds
    with replying(http):
        card.take_counts()
        seconds = answer(http, tokens)
        yield "beside a reply", card.take_counts(), seconds
    with ThreadPoolExecutor() as pool:
        card.take_counts()
        long = pool.submit(answer, http, tokens)
        while not (card.uploaded_experts > 1 << 28 or long.done()):
            time.sleep(0.005)
        card.take_counts()
        seconds = answer(http, 20)
        yield "a short turn's wait", card.take_counts(), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server")
    parser.add_argument("--tokens", type=int, default=12_000)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gib", type=float, default=4, help="the card's memory")
    parser.add_argument("--mtp", action="store_true", help="both draft with the model's MTP layer")
    options = parser.parse_args()
    print("Simulated.\n\n| Server | Case | Experts uploaded | Splits | Waits | Seconds |")
    print("|---" * 6 + "|")
    uploaded = {}
    for name in [OURS, *[PEER] * bool(options.llama_server)]:
        with (
            gpu_for_children(options.gib * 2**30, skips_arithmetic=True, **MID_RANGE_CARD) as card,
            start(name, options) as server,
            http_client(server) as http,
        ):
            for case, counts, seconds in measure(http, card, options.tokens):
                size = uploaded[name, case] = counts["uploaded_experts"]
                figures = f"{size / 1e9:.2f} GB | {counts['splits']} | {counts['waits']}"
                print(f"| {name} | {case} | {figures} | {seconds:.1f} |", flush=True)
    if options.llama_server:
        sys.exit(any(uploaded[OURS, own] > n * uploaded[PEER, other] for own, n, other in TARGETS))


if __name__ == "__main__":
    main()
