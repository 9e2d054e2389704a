"""Embeddings and rerank scores against llama-server's on the same GGUFs: agreement and throughput.

    python benchmarks/embeddings.py LLAMA_SERVER --embedder A.gguf --reranker B.gguf

The texts are the paragraphs of this project's docs. The servers take turns within each round. It
fails if a cosine is under 0.999, a ranking differs, or Foredraft is the slower on any workload.
"""

import argparse
import contextlib
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from foredraft.bench.child_server import child_server

QUERIES = ["How do I set an API key?", "Which drafter is the default?", "Is Windows supported?"]
# Its slots share one context, so this lets it put eight full inputs into a pass.
PEER_FLAGS = "-c 4096 -b 512 -ub 512 -np 8 --kv-unified --cache-ram 0"


def paragraphs(count):
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    found = [part for page in pages for part in page.read_text().split("\n\n")]
    prose = [part for part in found if part[:1].isalpha() and 100 < len(part) < 700]
    return prose[:: max(1, len(prose) // count)][:count]


@contextlib.contextmanager
def llama_server(binary, model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [binary, "-m", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=600, trust_env=False) as http,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield http
        finally:
            process.terminate()


@contextlib.contextmanager
def foredraft(model):
    with child_server(str(model)) as server:
        headers = {"Authorization": f"Bearer {server.api_key}"}
        with httpx.Client(
            base_url=server.url, headers=headers, timeout=600, trust_env=False
        ) as http:
            yield http


def embed(http, texts):
    data = http.post("/embeddings", json={"input": texts}).raise_for_status().json()["data"]
    return np.array([each["embedding"] for each in data])


def rerank(http, query, texts):
    reply = http.post("/rerank", json={"query": query, "documents": texts}).raise_for_status()
    return {each["index"]: each["relevance_score"] for each in reply.json()["results"]}


def embed_singly(http, texts, clients):
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(lambda text: embed(http, [text]), texts))


def race(name, work, count, ours, theirs, rounds):
    """Prints both rates, and returns the median of the rounds' ratios."""
    seconds = {ours: [], theirs: []}
    for turn in range(rounds):
        for http in (ours, theirs) if turn % 2 else (theirs, ours):
            began = time.perf_counter()
            work(http)
            seconds[http].append(time.perf_counter() - began)
    ratios = [peer / own for own, peer in zip(seconds[ours], seconds[theirs], strict=True)]
    own, peer = (count / statistics.median(seconds[http]) for http in (ours, theirs))
    ratio = statistics.median(ratios)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"{name}: {own:.1f} inputs/s against {peer:.1f}, ratio {ratio:.2f} ({spread})", flush=True
    )
    return ratio


def compare_embeddings(ours, theirs, texts, rounds):
    cosine = np.sum(embed(ours, texts) * embed(theirs, texts), axis=1).min()
    print(f"lowest cosine of {len(texts)}: {cosine:.6f}")
    short = [" ".join(text.split()[:8]) for text in texts]
    workloads = {
        "paragraphs in one request": lambda http: embed(http, texts),
        "short texts in one request": lambda http: embed(http, short),
        "short texts one by one": lambda http: embed_singly(http, short, 1),
        "paragraphs from 8 clients": lambda http: embed_singly(http, texts, 8),
    }
    ratios = [race(*each, len(texts), ours, theirs, rounds) for each in workloads.items()]
    return cosine > 0.999 and min(ratios) >= 1


def compare_reranking(ours, theirs, texts, rounds):
    same = True
    for query in QUERIES:
        own, peer = rerank(ours, query, texts), rerank(theirs, query, texts)
        moved = sum(a != b for a, b in zip(own, peer, strict=True))
        gap = max(abs(own[index] - peer[index]) for index in own)
        print(f"{query!r}: {moved} of {len(texts)} ranked elsewhere; scores within {gap:.4f}")
        same &= not moved
    work = ("paragraphs reranked", lambda http: rerank(http, QUERIES[0], texts))
    return race(*work, len(texts), ours, theirs, rounds) >= 1 and same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("--embedder")
    parser.add_argument("--reranker")
    parser.add_argument("--texts", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer-flags", default=PEER_FLAGS)
    arguments = parser.parse_args()
    passed = True
    for model, flag, compare in (
        (arguments.embedder, "--embeddings", compare_embeddings),
        (arguments.reranker, "--reranking", compare_reranking),
    ):
        if model:
            flags = [flag, *arguments.peer_flags.split()]
            with (
                foredraft(model) as ours,
                llama_server(arguments.llama_server, model, *flags) as peer,
            ):
                passed &= compare(ours, peer, paragraphs(arguments.texts), arguments.rounds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
