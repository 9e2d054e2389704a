"""Times an unloaded model's first token, against llama-server's start and first token.

Foredraft's server stays up, and loads the model for a chat request. Each side has loaded the file
once before, so it is in the page cache and Foredraft has its measurements of this machine.
"""

import statistics
import time

from benchmarks.race import servers

_CHAT = {"model": "default", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_PAUSE_SECONDS = 2


def add_arguments(parser):
    parser.add_argument("models", nargs="+", help="GGUF files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ctx-size", type=int, default=4096, help="for both servers")


def run(options):
    print("| Model | Foredraft | llama-server | Ratio of medians |\n|---|---|---|---|")
    for model in options.models:
        with servers.foredraft(model, options, ctx_size=options.ctx_size) as server:
            rounds = [(_ours(server), _theirs(model, options)) for _ in range(options.rounds + 1)]
        ours, theirs = zip(*rounds[1:], strict=True)
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"| {model} | {_spread(ours)} | {_spread(theirs)} | {ratio:.2f} |", flush=True)


def _ours(server):
    with servers.http_client(server) as http:
        http.post("/unload", json={}).raise_for_status()
        time.sleep(_PAUSE_SECONDS)
        began = time.perf_counter()
        http.post("/chat/completions", json=_CHAT).raise_for_status()
        seconds = time.perf_counter() - began
        http.post("/unload", json={}).raise_for_status()
    return seconds


def _theirs(model, options):
    time.sleep(_PAUSE_SECONDS)
    began = time.perf_counter()
    with (
        servers.peer("llama-server", model, options, "-c", options.ctx_size) as server,
        servers.http_client(server) as http,
    ):
        http.post("/chat/completions", json=_CHAT).raise_for_status()
        return time.perf_counter() - began


def _spread(times):
    return f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
