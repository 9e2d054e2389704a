"""Differences of a few percent, which whole requests on a noisy machine cannot resolve.

    python benchmarks/step_by_step.py MODEL.gguf [--draft DRAFT.gguf] [--idle N]

Several engines answer the same prompts in one process. Whichever is furthest behind takes the next
step, so that all of them meet the same noise. Only decoding is timed: as each request sees it, and
for each group of requests from its first step to its last.
"""

import argparse
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from foredraft.bench.workloads import BUNDLED, load_prompts, select
from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.prompter import Prompter
from foredraft.contracts.events import Delta, Finished
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading.engine import load_engine

IDLE_LENGTH = 800


def spec_of(arguments, spec_type, draft=None, cache_folder=None, head_start=None, **options):
    recipe = Recipe(
        model_name="model",
        checkpoints={"main": str(arguments.model)},
        recipe_options={"kernels": arguments.kernels, "flash_attn": True, **options},
        speculative_config={"spec_type": spec_type},
    )
    folders = {"cache_folder": cache_folder, "head_start": head_start}
    return ModelSpec(recipe, arguments.model, draft, **folders)


def load(*arguments, **options):
    return load_engine(spec_of(*arguments, **options))


def prompt_tokens(prompter, prompt):
    messages = tuple(Message(m["role"], m["content"]) for m in prompt.messages)
    return tuple(prompter.prompt(Conversation(messages)).tokens)


def leave_idle_conversations(engine, count):
    for number in range(count):
        prompt = tuple(range(1000 + number, 1000 + number + IDLE_LENGTH))
        engine.submit(GenerationRequest(f"idle-{number}", prompt, max_tokens=1))
    while engine.busy:
        engine.step()


def race(engines, requests, seconds, tokens, stats):
    """Returns what each engine wrote for each request."""
    done, written = Counter(), {name: defaultdict(list) for name in engines}
    for engine in engines.values():
        for request in requests:
            engine.submit(request)
    while busy := [name for name, engine in engines.items() if engine.busy]:
        name = min(busy, key=done.__getitem__)
        engine = engines[name]
        # An engine counts the time since its last step as its own, but here it was the others'.
        engine.scheduler.timer.lap(0)
        before, started = engine.stats(), time.perf_counter()
        events = engine.step()
        elapsed = time.perf_counter() - started
        emitted = sum(len(event.tokens) for event in events if isinstance(event, Delta))
        done[name] += emitted
        seconds[name, "whole"] += elapsed
        if engine.stats().steps > before.steps:
            seconds[name, "requests"] += elapsed * before.running
            seconds[name] += elapsed
            tokens[name] += emitted
        stats[name] += [event.speculation for event in events if isinstance(event, Finished)]
        for event in events:
            written[name][event.request_id] += [token.id for token in getattr(event, "tokens", ())]
    return written


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", type=Path)
    parser.add_argument(
        "--idle", type=int, default=0, help=f"conversations of {IDLE_LENGTH} tokens"
    )
    parser.add_argument("--workload", nargs="+", default=BUNDLED)
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--limit", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--kernels", default="auto")
    arguments = parser.parse_args()
    engines = {"none": load(arguments, "none")}
    if arguments.idle:
        engines["none, idle conversations"] = crowded = load(arguments, "none")
        leave_idle_conversations(crowded, arguments.idle)
    else:
        engines["auto"] = load(arguments, "auto")
    if arguments.draft:
        engines["auto, draft model"] = load(arguments, "auto", arguments.draft)
    vocabulary = LlamaVocabulary.open(arguments.model)
    prompter = Prompter(vocabulary, vocabulary.chat_template, {})
    sampling = SamplingConfig(temperature=arguments.temperature, seed=0)
    base = GenerationRequest("", (), sampling, None, arguments.max_tokens, use_history=False)
    print("| workload | at once | engine | tok/s | x none | estimated | group | drafting ms |")
    print("|---|---|---|---|---|---|---|---|")
    for workload in arguments.workload:
        requests = []
        for prompt in select(load_prompts(), [workload], arguments.limit):
            requests.append(replace(base, id=prompt.name, prompt=prompt_tokens(prompter, prompt)))
        for size in arguments.concurrency:
            seconds, tokens, stats = Counter(), Counter(), {name: [] for name in engines}
            steps = {name: engine.stats().steps for name, engine in engines.items()}
            for first in range(0, len(requests), size):
                race(engines, requests[first : first + size], seconds, tokens, stats)
            for name, engine in engines.items():
                speed, plain = (tokens[n] / seconds[n, "requests"] for n in (name, "none"))
                group = tokens[name] / seconds[name] / (tokens["none"] / seconds["none"])
                total = SpeculationStats.combined(stats[name])
                drafting = total.total.draft_seconds / (engine.stats().steps - steps[name])
                print(
                    f"| {workload} | {size} | {name} | {speed:.1f} "
                    f"| {speed / plain:.3f} "
                    f"| {total.estimated_speedup:.3f} | {group:.3f} | {drafting * 1e3:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
