"""The throughput of embedding and reranking, and the agreement of the embeddings.

The texts are the paragraphs of this project's docs. The servers take turns within each round. It
fails if a cosine is under 0.999, or Foredraft is the slower on any workload.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.race import servers
from foredraft.contracts.errors import BenchError

QUERY = "How do I set an API key?"
# Its slots share one context, so this lets it put eight full inputs into a pass.
PEER_FLAGS = "-c 4096 -b 512 -ub 512 -np 8 --kv-unified --cache-ram 0"


def paragraphs(count):
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    found = [part for page in pages for part in page.read_text().split("\n\n")]
    prose = [part for part in found if part[:1].isalpha() and 100 < len(part) < 700]
    return prose[:: max(1, len(prose) // count)][:count]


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
    work = ("paragraphs reranked", lambda http: rerank(http, QUERY, texts))
    return race(*work, len(texts), ours, theirs, rounds) >= 1


def add_arguments(parser):
    parser.add_argument("--embedder", type=Path)
    parser.add_argument("--reranker", type=Path)
    parser.add_argument("--texts", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer-flags", default=PEER_FLAGS)


def run(options):
    passed = True
    for model, flag, compare in (
        (options.embedder, "--embeddings", compare_embeddings),
        (options.reranker, "--reranking", compare_reranking),
    ):
        if model:
            flags = [flag, *options.peer_flags.split()]
            with (
                servers.foredraft(model, options) as our_server,
                servers.peer("llama-server", model, options, *flags) as their_server,
                servers.http_client(our_server) as ours,
                servers.http_client(their_server) as theirs,
            ):
                passed &= compare(ours, theirs, paragraphs(options.texts), options.rounds)
    if not passed:
        raise BenchError("The servers disagree, or Foredraft was the slower.")
