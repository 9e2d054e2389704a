"""What the prefix cache saves after a restart, and what it costs as a server ages.

    python -m benchmarks.prefix_cache restart MODEL.gguf
    python -m benchmarks.prefix_cache aging MODEL
    python -m benchmarks.prefix_cache turns MODEL --template Qwen3.5.jinja
    python -m benchmarks.prefix_cache growing MODEL

`restart` times the first token of a long prompt on a cold server, and again on a new server with
the same home. `aging` sends distinct prompts to an engine whose budgets they soon fill. `turns`
sends a user's turn after a tool loop and a pause, with idle prefill and without. `growing` sends a
raw prompt that grows while its last two tokens change.

MODEL is a GGUF, or a generated model such as llama, gemma3 or qwen35, on which the cache's own
cost shows most.
"""

import argparse
import io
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


def model_file(arguments, folder):
    generated = arguments.model in ARCHITECTURES
    return write_tiny_model(folder, arguments.model) if generated else Path(arguments.model)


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
    generated, path = arguments.model in ARCHITECTURES, model_file(arguments, folder)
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


def turns(arguments, folder):
    source = io.StringIO((Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text("utf-8"))
    loop = [{"role": "system", "content": source.read(1500)}, {"role": "user", "content": "Why?"}]
    for number in map(str, range(8)):
        call = {"id": number, "type": "function", "function": {"name": "read", "arguments": "{}"}}
        loop += [
            {"role": "assistant", "reasoning_content": source.read(300), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": number, "content": source.read(1000)},
        ]
    path, template = model_file(arguments, folder), arguments.template.read_text("utf-8")
    print("| idle prefill | prompt | computed | first token, s | a request in the pause, s |")
    for is_on in (False, True):
        options = {"ctx_size": 16384, "chat_template": template}
        with serve_model(
            folder / str(is_on), path, options=options | {"idle_prefill": is_on}
        ) as server:

            def ask(messages, max_tokens=1):
                body = {"model": "small", "messages": messages, "max_tokens": max_tokens}
                started = time.perf_counter()
                reply = server.http.post(
                    "/v1/chat/completions", json=body | {"temperature": 0}
                ).json()
                return reply, time.perf_counter() - started

            answer = ask(loop, 16)[0]["choices"][0]["message"]
            time.sleep(2)
            side = ask([{"role": "user", "content": "Hi"}])[1]
            time.sleep(arguments.pause)
            reply, seconds = ask([*loop, answer, {"role": "user", "content": "And then?"}])
            prompt, computed = reply["usage"]["prompt_tokens"], reply["timings"]["prompt_n"]
            print(f"| {is_on} | {prompt} | {computed} | {seconds:.2f} | {side:.2f} |", flush=True)


def growing(arguments, folder):
    pick, prompt, computed = random.Random(0), [], 0
    options = {"ctx_size": arguments.tokens + 256}
    with serve_model(folder, model_file(arguments, folder), options=options) as server:
        for step in range(1, 5):
            del prompt[-2:]
            prompt += pick.choices(range(256), k=arguments.tokens * step // 4 - len(prompt))
            body = {"model": "small", "prompt": prompt, "max_tokens": 8}
            computed += server.http.post("/v1/completions", json=body).json()["timings"]["prompt_n"]
    print(f"{computed} tokens computed in four steps, for a prompt that grew to {len(prompt)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {each.__name__: each for each in (restart, aging, turns, growing)}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--prompts", type=int, default=10_000)
    parser.add_argument("--budget-mb", type=int, default=64)
    parser.add_argument("--template", type=Path)
    parser.add_argument("--pause", type=float, default=20)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measures[given.measure](given, Path(scratch))
