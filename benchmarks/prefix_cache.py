"""What the prefix cache saves after a restart, and what it costs as a server ages.

    python -m benchmarks.prefix_cache restart MODEL.gguf
    python -m benchmarks.prefix_cache aging MODEL.gguf|llama|gemma3|qwen35

`restart` times the first token of a long prompt on a cold server, and again on a new server with
the same home. `aging` sends distinct prompts to an engine whose budgets they soon fill. The names
are generated models, on which the cache's own cost shows most.
"""

import argparse
import random
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil

from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.requests import GenerationRequest
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading.engine import load_engine
from tests.support.server import serve_model
from tests.support.tiny_models import ARCHITECTURES, write_tiny_model

PROMPT_TOKENS = 40
# A pause, in which the disk catches up, comes after this many prompts.
PAUSE_EVERY = 20


def restart(arguments, folder):
    source = (Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text("utf-8")
    prompt = LlamaVocabulary.open(Path(arguments.model)).encode(source)[: arguments.tokens]
    body = {"model": "small", "prompt": prompt, "temperature": 0}
    options = {"threads": None, "ctx_size": arguments.tokens + 256}
    server, seconds, texts = serve_model(folder, arguments.model, options=options), [], []
    for name in ("cold", "restarted"):
        with server:
            started = time.perf_counter()
            reply = server.http.post("/v1/completions", json=body | {"max_tokens": 1}).json()
            seconds.append(time.perf_counter() - started)
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            print(f"{name}: {seconds[-1]:.2f} s, {cached} of {len(prompt)} tokens cached")
            longer = server.http.post("/v1/completions", json=body | {"max_tokens": 16}).json()
            texts.append(longer["choices"][0]["text"])
    size = sum(file.stat().st_size for file in folder.rglob("*.kv")) / 1e6
    print(f"{seconds[0] / seconds[1]:.0f} times sooner, from {size:.0f} MB of files")
    print(f"the same text: {texts[0] == texts[1]}")


def aging(arguments, folder):
    generated = arguments.model in ARCHITECTURES
    path = write_tiny_model(folder, arguments.model) if generated else Path(arguments.model)
    budgets = {"cache_ram_mb": arguments.budget_mb, "cache_disk_mb": arguments.budget_mb}
    recipe = Recipe(
        model_name="model",
        checkpoints={"main": str(path)},
        recipe_options=budgets | {"ctx_size": 2048, "threads": 1 if generated else None},
    )
    engine = load_engine(ModelSpec(recipe, path, cache_folder=folder / "cache"))
    pick, tenth = random.Random(0), arguments.prompts // 10
    print("| prompts | ms each | host cache, MB | disk, MB | process, MB |\n|---|---|---|---|---|")
    for first in range(0, arguments.prompts, tenth):
        seconds = 0.0
        for number in range(first, first + tenth):
            # They begin alike, as a template makes them.
            prompt = (*range(8), *pick.choices(range(256), k=PROMPT_TOKENS - 8))
            started = time.perf_counter()
            engine.submit(GenerationRequest(str(number), prompt, max_tokens=2))
            while engine.busy:
                engine.step()
            seconds += time.perf_counter() - started
            while number % PAUSE_EVERY == PAUSE_EVERY - 1 and engine.work_while_idle():
                time.sleep(0.001)
        disk = sum(file.stat().st_size for file in folder.rglob("*.kv"))
        sizes = engine.prefix_cache.swapped_bytes, disk, psutil.Process().memory_info().rss
        figures = " | ".join(f"{size / 2**20:.0f}" for size in sizes)
        print(f"| {first + tenth} | {seconds / tenth * 1e3:.2f} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["restart", "aging"])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--prompts", type=int, default=10_000)
    parser.add_argument("--budget-mb", type=int, default=64)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"restart": restart, "aging": aging}[given.measure](given, Path(scratch))
